/* A process that SIGKILL does not end, as one that is stuck in a GPU's driver.
 *
 *   unkillable trap        serves a FUSE file system that answers nothing, until its input ends
 *   unkillable enter PID   asks that file system a question
 *
 * The kernel lets no signal end a request that the server has already read.
 */
#define _GNU_SOURCE
#include <fcntl.h>
#include <linux/fuse.h>
#include <poll.h>
#include <sched.h>
#include <stdio.h>
#include <sys/mount.h>
#include <sys/stat.h>
#include <unistd.h>

static char text[1 << 21];

int main(int count, char **words) {
    if (count == 3) {
        struct stat status;
        sprintf(text, "/proc/%s/cwd/trap/file", words[2]);
        return stat(text, &status);
    }
    int fuse = open("/dev/fuse", O_RDWR);
    sprintf(text, "fd=%d,rootmode=40000,user_id=0,group_id=0", fuse);
    if (mkdir("trap", 0700) || unshare(CLONE_NEWNS) || mount("", "/", "", MS_REC | MS_PRIVATE, 0) ||
        mount("trap", "trap", "fuse", 0, text) || read(fuse, text, sizeof text) < 0)
        return perror("unkillable"), 1;
    struct { struct fuse_out_header header; struct fuse_init_out body; } answer = {
        {sizeof answer, 0, ((struct fuse_in_header *)text)->unique}, {7, 31, .max_write = 4096}};
    write(fuse, &answer, sizeof answer), puts("ready"), fflush(stdout);
    struct pollfd ends[] = {{0, POLLIN}, {fuse, POLLIN}};
    while (poll(ends, 2, -1) && !ends[0].revents)
        read(fuse, text, sizeof text), close(creat("trapped", 0600));
}
