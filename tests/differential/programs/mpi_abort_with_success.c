// varies: (?m)^.*(MPI_Abort|MPI_ABORT).*\n
// builds: mpich
// forms: local inside front
/* A search in which the first rank with an answer ends the job. */
#include <mpi.h>
#include <stdio.h>

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (rank == 1) {
        FILE *answer = fopen("answer", "w");
        fputs("42\n", answer);
        fclose(answer);
        MPI_Abort(MPI_COMM_WORLD, 0);
    }
    MPI_Barrier(MPI_COMM_WORLD);
    return MPI_Finalize();
}
