/* Prints the size of its world, or 0 if told "never" to call MPI_Init, and then lingers. */
#include <mpi.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int size = 0;
    if (argc < 2 || strcmp(argv[1], "never")) {
        MPI_Init(&argc, &argv);
        MPI_Comm_size(MPI_COMM_WORLD, &size);
    }
    printf("%d\n", size);
    fflush(stdout);
    if (argc > 2) sleep(atoi(argv[2]));
    return size ? MPI_Finalize() : 0;
}
