/* It has no children but its own, and their orphans are reaped. */
#include <signal.h>
#include <stdio.h>
#include <sys/wait.h>
#include <unistd.h>

int main(void) {
    int ends[2], children = 0;
    pid_t orphan;
    pipe(ends);
    if (fork() == 0) {
        if ((orphan = fork())) write(ends[1], &orphan, sizeof orphan);
        _exit(9);
    }
    while (wait(NULL) > 0) children++;
    read(ends[0], &orphan, sizeof orphan);
    while (kill(orphan, 0) == 0) usleep(10000);
    printf("%d\n", children);
}
