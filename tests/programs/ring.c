/* An MPI program that knows nothing of rankguard. Rank 1 fails as the argument says. */
#include <mpi.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

int main(int argc, char **argv) {
    int rank, sum;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Barrier(MPI_COMM_WORLD);
    if (rank == 1 && argc > 1) {
        if (!strcmp(argv[1], "exit")) exit(7);
        if (!strcmp(argv[1], "forget")) exit(0);
        if (!strcmp(argv[1], "abort")) MPI_Abort(MPI_COMM_WORLD, 9);
        if (!strcmp(argv[1], "crash")) raise(SIGSEGV);
    }
    MPI_Allreduce(&rank, &sum, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    if (rank == 0) printf("sum %d\n", sum);
    return MPI_Finalize();
}
