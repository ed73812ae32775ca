// shell: echo 4 | "$@"
// ranks: 1
// builds: system openmpi
// forms: local
#include <mpi.h>
#include <stdio.h>

int main(void) {
    int size, number;
    MPI_Init(NULL, NULL);
    MPI_Comm_size(MPI_COMM_WORLD, &size);
    printf("%d %d\n", size, scanf("%d", &number));
    MPI_Finalize();
}
