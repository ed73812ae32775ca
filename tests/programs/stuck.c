/* An MPI program with the bug that argv[1] names. */
#include <mpi.h>
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#define IS(bug) !strcmp(argv[1], bug)
#define WORLD MPI_COMM_WORLD

void innermost(void) { *(volatile int *)0 = 0; }
void dive(int depth) { depth ? dive(depth - 1) : innermost(); }

int main(int argc, char **argv) {
    int rank, size, x = 0, y[2], flag = 0;
    MPI_Request requests[4];
    MPI_Comm half;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(WORLD, &rank), MPI_Comm_size(WORLD, &size);
    MPI_Comm_split(WORLD, rank > 0, -rank, &half);
    int left = (rank + size - 1) % size, right = (rank + 1) % size;
    puts("ready"), fflush(stdout);
    if (IS("tag")) {
        if (rank) MPI_Send(&x, 1, MPI_INT, 0, rank == 2 ? 9 : 0, WORLD);
        for (int worker = 1; worker < size && !rank; worker++)
            MPI_Recv(&x, 1, MPI_INT, worker, 0, WORLD, MPI_STATUS_IGNORE);
    } else if (IS("early")) {
        if (rank == 1) return MPI_Finalize(), 7;
        MPI_Bcast(&x, 1, MPI_INT, 1, WORLD);
    } else if (IS("halo")) {
        for (int step = 0; step < 9; step++) {
            if (rank == 2 && step == 3) sleep(999);
            MPI_Irecv(y, 1, MPI_INT, left, 0, WORLD, requests);
            MPI_Irecv(y + 1, 1, MPI_INT, right, 0, WORLD, requests + 1);
            MPI_Isend(&x, 1, MPI_INT, left, 0, WORLD, requests + 2);
            MPI_Isend(&x, 1, MPI_INT, right, 0, WORLD, requests + 3);
            MPI_Waitall(4, requests, MPI_STATUSES_IGNORE);
        }
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
    } else if (IS("swap")) { /* rank 0 has its message from rank 1, and waits for rank 2's */
        if (rank == 2) sleep(999);
        if (rank == 1) {
            MPI_Isendrecv(&x, 1, MPI_INT, 0, 0, y, 1, MPI_INT, 0, 0, WORLD, requests);
            MPI_Wait(requests, MPI_STATUS_IGNORE);
        } else if (rank == 0) {
            MPI_Irecv(y, 1, MPI_INT, 1, 0, WORLD, requests);
            MPI_Irecv(y + 1, 1, MPI_INT, 2, 0, WORLD, requests + 1);
            MPI_Isend(&x, 1, MPI_INT, 1, 0, WORLD, requests + 2);
            MPI_Waitall(3, requests, MPI_STATUSES_IGNORE);
        }
#endif
    } else if (IS("half") && rank) {
        if (rank == 2) sleep(999);
        MPI_Recv(&x, 1, MPI_INT, size - 1 - 2, 5, half, MPI_STATUS_IGNORE);
    } else if (IS("mismatch")) {
        if (rank == 2) MPI_Ibarrier(WORLD, requests), MPI_Wait(requests, MPI_STATUS_IGNORE);
        else MPI_Allreduce(&x, y, 1, MPI_INT, MPI_SUM, WORLD);
    } else if (IS("poll") && rank) {
        if (rank == 2) sleep(999);
        while (!flag) MPI_Iprobe(2, 0, WORLD, &flag, MPI_STATUS_IGNORE), usleep(100000);
    } else if (IS("crash") && rank == 1) {
        dive(12);
    }
    MPI_Barrier(WORLD);
    return MPI_Finalize();
}
