// builds: mpich system
// forms: local
// ranks: 1
/* The spawned program stands behind a wrapper that PATH resolves. */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    MPI_Comm other;
    MPI_Init(&argc, &argv);
    MPI_Comm_get_parent(&other);
    if (other == MPI_COMM_NULL)
        MPI_Comm_spawn("env", (char *[]){"./task", "child", 0}, 1, MPI_INFO_NULL, 0, MPI_COMM_SELF,
                       &other, MPI_ERRCODES_IGNORE);
    else
        puts(argv[1]);
    MPI_Comm_disconnect(&other);
    MPI_Finalize();
}
