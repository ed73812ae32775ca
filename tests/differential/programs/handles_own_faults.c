/* Runtimes with a garbage collector fault on purpose. */
#include <setjmp.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>

static sigjmp_buf back;
static void recover(int signum) { siglongjmp(back, signum); }

int main(void) {
    signal(SIGSEGV, recover);
    signal(SIGABRT, recover);
    if (!sigsetjmp(back, 1)) *(volatile int *)NULL = 1;
    if (!sigsetjmp(back, 1)) abort();
    fputs("Segmentation fault (handled)\n", stderr);
    puts("recovered");
}
