"""The numbers of the system calls that a standby's tracer knows, on x86-64 and on 64-bit ARM."""

import errno

_MACHINES = ("x86_64", "aarch64")

# These touch nothing outside the process.
_PRIVATE = """
    mmap:9:222 mprotect:10:226 munmap:11:215 brk:12:214 mremap:25:216 madvise:28:233 mincore:27:232
    mbind:237:235 get_mempolicy:239:236 membarrier:324:283 arch_prctl:158: umask:95:166
    rt_sigaction:13:134 rt_sigprocmask:14:135 rt_sigreturn:15:139 sigaltstack:131:132
    futex:202:98 sched_yield:24:124 set_robust_list:273:99 rseq:334:293 set_tid_address:218:96
    exit:60:93 restart_syscall:219:128 poll:7: ppoll:271:73
    getpid:39:172 getppid:110:173 gettid:186:178 getpgrp:111: getpgid:121:155 getsid:124:156
    getuid:102:174 geteuid:107:175 getgid:104:176 getegid:108:177 getgroups:115:158
    getresuid:118:148 getresgid:120:150 capget:125:90 getrlimit:97:163 getrusage:98:165
    sched_getaffinity:204:123 sched_get_priority_max:146:125 sched_get_priority_min:147:126
    getpriority:140:141 getcpu:309:168 uname:63:160 sysinfo:99:179 getcwd:79:17 getrandom:318:278
    clock_gettime:228:113 clock_getres:229:114 gettimeofday:96:169 time:201: times:100:153
    pipe:22: pipe2:293:59 eventfd2:290:19 epoll_create1:291:20 socket:41:198 socketpair:53:199
    fstat:5:80
"""
# These touch only the descriptor that is their first argument.
_ON_DESCRIPTOR = """
    read:0:63 pread64:17:67 readv:19:65 write:1:64 writev:20:66 lseek:8:62 close:3:57 dup:32:23
    getdents64:217:61 fadvise64:221:223 getsockname:51:204 getsockopt:55:209 setsockopt:54:208
    recvfrom:45:207 recvmsg:47:212 sendto:44:206 fcntl:72:25 ioctl:16:29 bind:49:200 connect:42:203
"""
# These take a path. For those in FROM_FOLDER, the descriptor of a folder comes before it.
_ON_PATH = """
    open:2: stat:4: lstat:6: access:21: readlink:89: mkdir:83: statfs:137:43
    openat:257:56 newfstatat:262:79 statx:332:291 faccessat:269:48 faccessat2:439:439
    readlinkat:267:78 mkdirat:258:34
"""
_OTHERS = """
    clone:56:220 clone3:435:435 fork:57: vfork:58: execve:59:221 exit_group:231:94 kill:62:129
    nanosleep:35:101 clock_nanosleep:230:115 select:23: pselect6:270:72
    prlimit64:302:261 prctl:157:167 sched_setaffinity:203:122 chdir:80:49 flock:73:32
    unlink:87: unlinkat:263:35 rename:82: renameat:264:38 listen:50:201 dup2:33: dup3:292:24
"""

PRIVATE, ON_DESCRIPTOR, ON_PATH = (
    frozenset(entry.partition(":")[0] for entry in table.split())
    for table in (_PRIVATE, _ON_DESCRIPTOR, _ON_PATH)
)
FROM_FOLDER = ON_PATH - {"open", "stat", "lstat", "access", "readlink", "mkdir", "statfs"}


def names(machine: str) -> dict[int, str]:
    """By number. Raises OSError for another kind of machine."""
    if machine not in _MACHINES:
        raise OSError(errno.ENOSYS, f"the system calls of {machine} are not known")
    column = 1 + _MACHINES.index(machine)
    rows = (entry.split(":") for entry in (_PRIVATE + _ON_DESCRIPTOR + _ON_PATH + _OTHERS).split())
    return {int(row[column]): row[0] for row in rows if row[column]}
