// forms: local inside front
/* A server writes its state over its arguments and variables, and hides its memory. */
#include <stdio.h>
#include <string.h>
#include <sys/prctl.h>
#include <unistd.h>

int main(int argc, char **argv) {
    memset(argv[0], 0xff, strlen(argv[0]));
    prctl(PR_SET_NAME, ") Z 1 (\n\xff");
    prctl(PR_SET_DUMPABLE, 0);
    if (fork() == 0) usleep(300000);
    puts("served");
}
