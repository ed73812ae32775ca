// varies: :\d+\]
/* Shared windows, MPI's own files, a handled error, and work after MPI_Finalize. */
#include <mpi.h>
#include <stdio.h>
#include <unistd.h>

int main(int argc, char **argv) {
    int rank, *shared;
    MPI_Win window;
    MPI_File file;
    MPI_Init(&argc, &argv);
    MPI_Comm_rank(MPI_COMM_WORLD, &rank);
    MPI_Win_allocate_shared(sizeof rank, 1, MPI_INFO_NULL, MPI_COMM_SELF, &shared, &window);
    *shared = rank + 1;
    MPI_File_open(MPI_COMM_WORLD, "ranks", MPI_MODE_CREATE | MPI_MODE_WRONLY, MPI_INFO_NULL, &file);
    MPI_File_write_at(file, rank * sizeof rank, shared, 1, MPI_INT, MPI_STATUS_IGNORE);
    MPI_File_close(&file);
    MPI_Win_free(&window);
    MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN);
    int refused = MPI_Send(&rank, 1, MPI_INT, 99, 0, MPI_COMM_WORLD) != MPI_SUCCESS;
    MPI_Finalize();
    sleep(rank);
    printf("%d %d\n", rank, refused);
}
