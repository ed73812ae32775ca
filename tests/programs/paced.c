/* Steps that "compute" or "sleep", for ever. The rank in argv[2] has half as much again to do. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    int work = rank == atoi(argv[2]) ? 150 : 100;
    puts("ready"), fflush(stdout);
    for (;;) {
        if (!strcmp(argv[1], "sleep")) usleep(work * 1000);
        else for (volatile long count = 0; count < work * 200000L; count++);
        MPI_Barrier(MPI_COMM_WORLD);
    }
}
