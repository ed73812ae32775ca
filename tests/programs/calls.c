/* Prints the nanoseconds that a call takes, of those that one rank can make by itself. */
#include <mpi.h>
#include <stdio.h>

int main(void) {
    int x = 1, y, rounds = 1000000;
    MPI_Request request;
    MPI_Init(NULL, NULL);
    double began = MPI_Wtime();
    for (int round = 0; round < rounds; round++) {
        MPI_Irecv(&y, 1, MPI_INT, 0, round % 100, MPI_COMM_WORLD, &request);
        MPI_Send(&x, 1, MPI_INT, 0, round % 100, MPI_COMM_WORLD);
        MPI_Wait(&request, MPI_STATUS_IGNORE);
        MPI_Allreduce(&x, &y, 1, MPI_INT, MPI_SUM, MPI_COMM_WORLD);
    }
    printf("%f\n", (MPI_Wtime() - began) / rounds / 4 * 1e9);
    return MPI_Finalize();
}
