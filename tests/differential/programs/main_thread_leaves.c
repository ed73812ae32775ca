/* The process looks like a zombie in /proc while its other thread works. */
#include <pthread.h>
#include <stdio.h>
#include <unistd.h>

static void *work(void *unused) {
    usleep(1500000);
    puts("worked");
    return unused;
}

int main(void) {
    pthread_t thread;
    pthread_create(&thread, NULL, work, NULL);
    pthread_exit(NULL);
}
