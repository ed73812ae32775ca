// run: task
// builds: openmpi system
// forms: local inside front
/* Open MPI looks there after PATH. */
#include <stdio.h>

int main(void) { puts("found"); }
