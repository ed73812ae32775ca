// builds: mpich openmpi
// forms: local
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    int rank, *number, found;
    MPI_Comm other, all;
    MPI_Init(&argc, &argv);
    MPI_Comm_get_parent(&other);
    if (other == MPI_COMM_NULL) {
        char *programs[] = {"./task", "./task"}, *one[] = {"a b", 0}, *two[] = {"c=d", 0};
        MPI_Comm_spawn_multiple(2, programs, (char **[]){one, two}, (int[]){1, 1},
                                (MPI_Info[]){MPI_INFO_NULL, MPI_INFO_NULL}, 0, MPI_COMM_WORLD,
                                &other, MPI_ERRCODES_IGNORE);
    }
    MPI_Intercomm_merge(other, argc > 1, &all);
    MPI_Comm_rank(all, &rank);
    MPI_Comm_get_attr(MPI_COMM_WORLD, MPI_APPNUM, &number, &found);
    printf("%d %d %s\n", rank, found ? *number : -1, argc > 1 ? argv[1] : "parent");
    fflush(stdout);
    MPI_Comm_free(&all);
    MPI_Comm_disconnect(&other);
    MPI_Finalize();
}
