/* Preloaded, this stands in for a file server that holds every path with SLOW_PATH in it.
 *
 * Each call on such a path adds a byte to the file "calls", and takes SLOW_MICROSECONDS. A call
 * whose path also has HUNG_PATH in it makes the file "hung", and never returns.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>
#include <sys/syscall.h>
#include <unistd.h>
#include <linux/fcntl.h>

static void add_to(const char *name) {
    int fd = syscall(SYS_openat, AT_FDCWD, name, O_WRONLY | O_CREAT | O_APPEND, 0666);
    if (write(fd, ".", 1)) close(fd);
}

static void ask_server(const char *path) {
    const char *slow = getenv("SLOW_PATH"), *hung = getenv("HUNG_PATH");
    const char *delay = getenv("SLOW_MICROSECONDS");
    if (!slow || !path || !strstr(path, slow)) return;
    add_to("calls");
    if (delay) usleep(atoi(delay));
    if (hung && strstr(path, hung)) {
        add_to("hung");
        for (;;) pause();
    }
}

#define WRAP(result, name, path)                                                \
    result name(void *a, void *b, void *c) {                                    \
        ask_server(path);                                                       \
        return ((result (*)(void *, void *, void *))dlsym(RTLD_NEXT, #name))(a, b, c); \
    }

WRAP(int, open, a) WRAP(int, open64, a) WRAP(void *, opendir, a)
WRAP(int, mkdir, a) WRAP(int, rename, a)
WRAP(int, stat, a) WRAP(int, stat64, a) WRAP(int, __xstat64, b)
WRAP(int, lstat, a) WRAP(int, lstat64, a) WRAP(int, __lxstat64, b)
