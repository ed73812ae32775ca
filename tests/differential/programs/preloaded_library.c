// shell: gcc -shared -fPIC -DLIBRARY task.c -o tool.so; LD_PRELOAD=$PWD/tool.so "$@"
// builds: mpich
// forms: local inside front
/* A tool with a thread of its own is loaded into every process. */
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

#ifdef LIBRARY
static void *sample(void *unused) {
    for (;;) pause();
}
__attribute__((constructor)) static void start(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, sample, NULL);
}
#else
int main(void) { puts("sampled"); }
#endif
