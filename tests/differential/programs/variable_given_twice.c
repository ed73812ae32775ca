// shell: ./task "$@"
// builds: mpich
// forms: alone
/* With arguments, it runs them with an environment that no shell would make. */
#define _GNU_SOURCE
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

int main(int argc, char **argv) {
    char *all[999] = {"COLOUR=first", "COLOUR=second", "SHAPE"};
    for (int n = 0; environ[n]; n++) all[n + 3] = environ[n];
    return argc > 1 ? execvpe(argv[1], argv + 1, all) : puts(getenv("COLOUR")) < 0;
}
