/* The same as ring.py. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv) {
    int rank, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    if (strcmp(argv[1], "clean") && system("setsid -f sleep 1000")) return 1;
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 3 && !strcmp(argv[1], "fail")) exit(7);
    if (rank == 3 && !strcmp(argv[1], "kill")) raise(SIGKILL);
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) printf("sum %d\n", sum);
    return MPI_Finalize();
}
