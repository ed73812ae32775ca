/* Ranks print and meet at each step. At step 3, rank 2 does what argv[1] says. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

void wait_for_licence(void) {
    for (;;) sleep(1000);
}

int main(int argc, char **argv) {
    int rank;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    int is_slow = !strcmp(argv[1], "slow");
    for (int step = 0; step < (is_slow ? 12 : 5); step++) {
        printf("rank %d is at step %d\n", rank, step);
        if (is_slow) usleep(500000);
        if (rank == 2 && step == 3 && !is_slow) {
            fflush(stdout);
            fclose(fopen("struck", "w"));
            if (!strcmp(argv[1], "crash")) *(volatile int *)0 = 0;
            wait_for_licence();
        }
        MPI_Barrier(MPI_COMM_WORLD);
    }
    return MPI_Finalize();
}
