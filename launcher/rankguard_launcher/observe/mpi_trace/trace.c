/* --trace-mpi: keeps what this rank does in MPI where its agent can read it. See memory.py.
 *
 * This library is preloaded into every process of a rank, and must harm none of them:
 *   - It is not linked to MPI. Each call goes on to the next library that defines it, which may
 *     be another tool.
 *   - It sends no message and changes no argument. Arguments pass as machine words, so they arrive
 *     whole even if the program's MPI is not the one that this was built for.
 *   - Until MPI_Init has shown that this process is the rank, it only passes calls on.
 */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <mpi.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#if !defined(__x86_64__) && !defined(__aarch64__)
#error "only on x86-64 and ARM64 do all of MPI's arguments pass as machine words"
#endif

/* The calls, and which of their arguments say what. The first argument is 1. */

enum Kind {
    INIT, FINALIZE,
    WORK,    /* it sends, receives or joins a collective; with `request`, it only begins that */
    PLAN,    /* it makes a persistent request */
    START, WAIT_ALL, WAIT_ANY, POLL, CANCEL, FREE_COMM
};

typedef struct {
    const char *name;
    enum Kind kind;
    char comm, to, send_tag, from, receive_tag, root, request, count, new_comm, found;
    bool is_collective, only_looks;
} Call;

#define SEND .kind = WORK, .to = 4, .send_tag = 5, .comm = 6
#define RECEIVE .kind = WORK, .from = 4, .receive_tag = 5, .comm = 6
#define SEND_PLAN .kind = PLAN, .to = 4, .send_tag = 5, .comm = 6, .request = 7
#define SWAP .kind = WORK, .to = 4, .send_tag = 5, .from = 9, .receive_tag = 10, .comm = 11
#define SWAP_IN_PLACE .kind = WORK, .to = 4, .send_tag = 5, .from = 6, .receive_tag = 7, .comm = 8
#define PROBE .from = 1, .receive_tag = 2, .comm = 3
#define ALL(at) .kind = WORK, .is_collective = true, .comm = at
#define MAKE_COMM(at) ALL(1), .new_comm = at
/* A collective and its non-blocking twin. */
#define TWINS(X, Name, name, at, ...) \
    X(Name, name, ALL(at), __VA_ARGS__) X(I##name, i##name, ALL(at), .request = at + 1, __VA_ARGS__)

/* Programs test whether these exist, so we define them only for a library that has them. */
#if MPI_VERSION >= 4 || OMPI_MAJOR_VERSION >= 5
#define NON_BLOCKING_SWAPS(X) X(Isendrecv, isendrecv, SWAP, .request = 12) \
    X(Isendrecv_replace, isendrecv_replace, SWAP_IN_PLACE, .request = 9)
#else
#define NON_BLOCKING_SWAPS(X)
#endif

/* From MPI 4 on, each of these also has a form for large counts, whose name ends in _c. */
#define CALLS_WITH_A_COUNT(X) \
    X(Send, send, SEND) X(Isend, isend, SEND, .request = 7) \
    X(Ssend, ssend, SEND) X(Issend, issend, SEND, .request = 7) \
    X(Bsend, bsend, SEND) X(Ibsend, ibsend, SEND, .request = 7) \
    X(Rsend, rsend, SEND) X(Irsend, irsend, SEND, .request = 7) \
    X(Recv, recv, RECEIVE) X(Irecv, irecv, RECEIVE, .request = 7) \
    X(Sendrecv, sendrecv, SWAP) X(Sendrecv_replace, sendrecv_replace, SWAP_IN_PLACE) \
    NON_BLOCKING_SWAPS(X) \
    X(Send_init, send_init, SEND_PLAN) X(Ssend_init, ssend_init, SEND_PLAN) \
    X(Bsend_init, bsend_init, SEND_PLAN) X(Rsend_init, rsend_init, SEND_PLAN) \
    X(Recv_init, recv_init, .kind = PLAN, .from = 4, .receive_tag = 5, .comm = 6, .request = 7) \
    TWINS(X, Bcast, bcast, 5, .root = 4) TWINS(X, Reduce, reduce, 7, .root = 6) \
    TWINS(X, Gather, gather, 8, .root = 7) TWINS(X, Scatter, scatter, 8, .root = 7) \
    TWINS(X, Allreduce, allreduce, 6) TWINS(X, Allgather, allgather, 7) \
    TWINS(X, Alltoall, alltoall, 7) TWINS(X, Reduce_scatter_block, reduce_scatter_block, 6) \
    TWINS(X, Scan, scan, 6) TWINS(X, Exscan, exscan, 6)

/* The _c forms of these take other arrays, so where a library lacks one we could not stand in. */
#define CALLS_WITH_MANY_COUNTS(X) \
    TWINS(X, Gatherv, gatherv, 9, .root = 8) TWINS(X, Scatterv, scatterv, 9, .root = 8) \
    TWINS(X, Allgatherv, allgatherv, 8) TWINS(X, Alltoallv, alltoallv, 9) \
    TWINS(X, Alltoallw, alltoallw, 9) TWINS(X, Reduce_scatter, reduce_scatter, 6)

#define OTHER_CALLS(X) \
    X(Init, init, .kind = INIT) X(Init_thread, init_thread, .kind = INIT) \
    X(Finalize, finalize, .kind = FINALIZE) TWINS(X, Barrier, barrier, 1) \
    X(Probe, probe, .kind = WORK, PROBE, .only_looks = true) \
    X(Mprobe, mprobe, .kind = WORK, PROBE) \
    X(Iprobe, iprobe, .kind = POLL) X(Improbe, improbe, .kind = POLL, PROBE, .found = 4) \
    X(Start, start, .kind = START, .request = 1) \
    X(Startall, startall, .kind = START, .count = 1, .request = 2) \
    X(Wait, wait, .kind = WAIT_ALL, .request = 1) \
    X(Waitall, waitall, .kind = WAIT_ALL, .count = 1, .request = 2) \
    X(Waitany, waitany, .kind = WAIT_ANY, .count = 1, .request = 2) \
    X(Waitsome, waitsome, .kind = WAIT_ANY, .count = 1, .request = 2) \
    X(Test, test, .kind = POLL) X(Testall, testall, .kind = POLL) \
    X(Testany, testany, .kind = POLL) X(Testsome, testsome, .kind = POLL) \
    X(Request_get_status, request_get_status, .kind = POLL) X(Cancel, cancel, .kind = CANCEL) \
    X(Comm_dup, comm_dup, MAKE_COMM(2)) X(Comm_dup_with_info, comm_dup_with_info, MAKE_COMM(3)) \
    X(Comm_split, comm_split, MAKE_COMM(4)) X(Comm_split_type, comm_split_type, MAKE_COMM(5)) \
    X(Comm_create, comm_create, MAKE_COMM(3)) X(Graph_create, graph_create, MAKE_COMM(6)) \
    X(Cart_create, cart_create, MAKE_COMM(6)) X(Cart_sub, cart_sub, MAKE_COMM(3)) \
    X(Dist_graph_create, dist_graph_create, MAKE_COMM(9)) \
    X(Dist_graph_create_adjacent, dist_graph_create_adjacent, MAKE_COMM(10)) \
    X(Comm_free, comm_free, .kind = FREE_COMM, .comm = 1) \
    X(Comm_disconnect, comm_disconnect, .kind = FREE_COMM, .comm = 1)

#define CALLS(X) CALLS_WITH_A_COUNT(X) CALLS_WITH_MANY_COUNTS(X) OTHER_CALLS(X)
#define AS_NUMBER(Name, ...) call_##Name,
#define AS_ROW(Name, lower, ...) {"MPI_" #Name, __VA_ARGS__},
enum { call_none, CALLS(AS_NUMBER) CALL_COUNT };
static const Call calls[] = {{""}, CALLS(AS_ROW)};

/* The shared memory. memory.py has the same layout. */

enum { NAMES = 128, NAME_SIZE = 32, OPERATIONS = 64, COMMS = 256, RECENT = 8, TALLIES = 4096 };
enum State { UNUSED, MISFIT, RUNNING, FINALIZING, FINISHED };
enum Role { UNKNOWN, SENDS, RECEIVES, JOINS };
enum { ANY = -1, TAG_CLASSES = 64 };

typedef struct {
    int32_t role, call;
    uint32_t comm; /* its id */
    int32_t peer;  /* by its rank in that */
    int64_t tag;   /* for a collective, its number */
} Operation;

typedef struct {
    uint32_t id; /* the same on every member */
    int32_t rank, size, made_by;
    int64_t collectives; /* that this rank has entered */
    struct { int32_t call, root; } recent[RECENT];
} Comm;

/* How many messages this rank has sent to, or asked of, one peer with one class of tags. */
typedef struct {
    uint64_t key;
    uint32_t count;
    int32_t last_tag;
} Tally;

typedef struct {
    int32_t state, call, operation_count, waits_for_any, other_threads, has_lost_count;
    int64_t calls, time_inside, began_at, entered_at, left_at, polled_at; /* in nanoseconds */
    int64_t processor_outside, thread;
    Operation operations[OPERATIONS];
    char names[NAMES][NAME_SIZE];
    Comm comms[COMMS];
    Tally tallies[TALLIES];
} Trace;
_Static_assert((int)CALL_COUNT <= (int)NAMES, "every call's name must fit");

static Trace *trace;

/* What only this process needs. */

typedef uintptr_t Word;
#define WORDS Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word, Word
typedef int (*Function)(WORDS);
typedef struct {
    Word handle;
    bool is_persistent;
    Operation operation;
} Request;

enum { REQUESTS = 4096, LONG_STRETCH = 100000 /* nanoseconds */ };
static Request requests[REQUESTS];
static Word comm_handles[COMMS], null_request, null_comm;
static unsigned char comm_guesses[256];
static unsigned comms_made;
static MPI_Group world_group;
static MPI_Comm (*comm_of_fortran)(MPI_Fint);
static MPI_Request (*request_of_fortran)(MPI_Fint);
static __thread __attribute__((tls_model("initial-exec"))) bool is_inside, is_main_thread;

#define ADD(place, amount) __atomic_add_fetch(&(place), amount, __ATOMIC_RELAXED)
#define HANDLE(handle) \
    (sizeof(MPI_Comm) == sizeof(int) ? (Word)(unsigned)(Word)(handle) : (Word)(handle))

static int64_t now(clockid_t clock) {
    struct timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1000000000LL + time.tv_nsec;
}

static uint32_t hash(uint64_t value) { return value * 0x9E3779B97F4A7C15ULL >> 32; }

/* Finding MPI's own functions */

typedef struct {
    int skip;
    char name[4096];
} Search;

static int copy_name(struct dl_phdr_info *library, size_t size, void *data) {
    Search *search = data;
    if (search->skip--) return false;
    snprintf(search->name, sizeof search->name, "%s", library->dlpi_name);
    return true;
}

/* Python loads MPI in a scope of its own, where RTLD_NEXT does not look. */
static void *find(const char *symbol) {
    void *found = dlsym(RTLD_NEXT, symbol);
    Dl_info ours, its;
    dladdr((void *)find, &ours);
    for (int number = 1; !found; number++) {
        Search search = {number};
        if (!dl_iterate_phdr(copy_name, &search)) break;
        void *library = dlopen(search.name, RTLD_LAZY | RTLD_NOLOAD);
        if (!library) continue;
        found = dlsym(library, symbol);
        if (found && dladdr(found, &its) && its.dli_fbase == ours.dli_fbase) found = NULL;
        dlclose(library);
    }
    dlerror();
    return found;
}

#define REAL(name) ({ static __typeof__(&name) real; real ? real : (real = find(#name)); })

/* Communicators and messages */

static Comm *comm_of(Word handle) {
    unsigned char *guess = &comm_guesses[hash(handle) % 256];
    if (comm_handles[*guess] == handle) return &trace->comms[*guess];
    for (unsigned slot = 0; slot < COMMS && slot < comms_made; slot++)
        if (comm_handles[slot] == handle) return &trace->comms[*guess = slot];
    return NULL;
}

/* Each member works out the same id, from the call that made it and its first member. */
static void add_comm(MPI_Comm handle, uint64_t origin, int made_by) {
    Comm comm = {.made_by = made_by};
    MPI_Group group;
    int zero = 0, first;
    REAL(PMPI_Comm_rank)(handle, &comm.rank);
    REAL(PMPI_Comm_size)(handle, &comm.size);
    REAL(PMPI_Comm_group)(handle, &group);
    REAL(PMPI_Group_translate_ranks)(group, 1, &zero, world_group, &first);
    REAL(PMPI_Group_free)(&group);
    comm.id = hash((uint64_t)hash(origin) << 32 | (first + 1)) | 1;
    for (int tries = 0; tries < COMMS; tries++) {
        unsigned slot = (ADD(comms_made, 1) - 1) % COMMS;
        if (__sync_bool_compare_and_swap(&comm_handles[slot], 0, HANDLE(handle))) {
            trace->comms[slot] = comm;
            return;
        }
    }
}

static void tally(Operation message) {
    if (message.role != SENDS && message.role != RECEIVES) return;
    uint64_t class = message.tag == ANY ? TAG_CLASSES : message.tag % TAG_CLASSES;
    uint64_t key = (uint64_t)message.comm << 32 | (uint64_t)(message.peer + 1) << 8 | class << 1;
    key |= message.role == SENDS;
    for (unsigned tries = 0, slot = hash(key); tries < 16; tries++, slot++) {
        Tally *entry = &trace->tallies[slot % TALLIES];
        if (!entry->key) __sync_bool_compare_and_swap(&entry->key, 0, key);
        if (entry->key == key) {
            ADD(entry->count, 1);
            entry->last_tag = message.tag;
            return;
        }
    }
    trace->has_lost_count = true;
}

/* One call */

typedef struct {
    int number;
    const Call *call;
    const Word *arguments;
    bool is_fortran; /* which passes everything by reference */
} Use;

static Word argument(const Use *use, int at) { return use->arguments[at - 1]; }

static int integer(const Use *use, int at) {
    return use->is_fortran ? *(MPI_Fint *)argument(use, at) : (int)argument(use, at);
}

static Word comm_behind(const Use *use, int at) {
    void *place = (void *)argument(use, at);
    if (!place) return 0;
    if (!use->is_fortran || sizeof(MPI_Comm) == sizeof(int)) return HANDLE(*(MPI_Comm *)place);
    return HANDLE(comm_of_fortran(*(MPI_Fint *)place));
}

static Word request_at(const Use *use, int index) {
    void *array = (void *)argument(use, use->call->request);
    if (!array) return 0;
    if (!use->is_fortran || sizeof(MPI_Comm) == sizeof(int))
        return HANDLE(((MPI_Request *)array)[index]);
    return HANDLE(request_of_fortran(((MPI_Fint *)array)[index]));
}

static Request *entry_of(Word request) { return &requests[hash(request) % REQUESTS]; }

static int add_message(const Use *use, Comm *comm, int role, int peer_at, int tag_at,
                       Operation *to) {
    if (!peer_at) return 0;
    int peer = integer(use, peer_at), tag = integer(use, tag_at);
    if (peer == MPI_PROC_NULL) return 0;
    *to = (Operation){role, use->number, comm->id, peer < 0 ? ANY : peer, tag < 0 ? ANY : tag};
    return 1;
}

/* Returns how many operations the call has: two for a Sendrecv, and none for MPI_PROC_NULL. */
static int describe(const Use *use, Operation *operations) {
    const Call *call = use->call;
    Word handle = use->is_fortran ? comm_behind(use, call->comm) : argument(use, call->comm);
    Comm *comm = comm_of(HANDLE(handle));
    operations[0] = (Operation){UNKNOWN, use->number};
    if (!comm) return 1;
    if (call->is_collective) {
        int64_t number = ++comm->collectives;
        comm->recent[number % RECENT].call = use->number;
        comm->recent[number % RECENT].root = call->root ? integer(use, call->root) : ANY;
        operations[0] = (Operation){JOINS, use->number, comm->id, ANY, number};
        return 1;
    }
    int count = add_message(use, comm, RECEIVES, call->from, call->receive_tag, operations);
    return count + add_message(use, comm, SENDS, call->to, call->send_tag, operations + count);
}

/* The same for a call that waits for requests. */
static int collect(const Use *use, Operation *operations) {
    int count = 0, given = use->call->count ? integer(use, use->call->count) : 1;
    for (int index = 0; index < given; index++) {
        Word request = request_at(use, index);
        Request *entry = entry_of(request);
        if (request == null_request) continue;
        if (count == OPERATIONS) {
            operations[count - 1].role = UNKNOWN;
            break;
        }
        operations[count++] = entry->handle == request ? entry->operation : (Operation){UNKNOWN};
        /* MPI uses a handle again, perhaps in a call that we do not see. */
        if (use->call->kind == WAIT_ALL && !entry->is_persistent) entry->handle = 0;
    }
    return count;
}

static void start_requests(const Use *use) {
    for (int index = use->call->count ? integer(use, use->call->count) : 1; index-- > 0;) {
        Request *entry = entry_of(request_at(use, index));
        if (entry->handle == request_at(use, index) && entry->is_persistent) {
            tally(entry->operation);
        } else {
            trace->has_lost_count = true;
        }
    }
}

static int call_with(Function function, const Word *a) {
    return function(a[0], a[1], a[2], a[3], a[4], a[5], a[6], a[7], a[8], a[9],
                    a[10], a[11], a[12]);
}

/* The processor time since this was last asked. It costs a system call, so we ask only after a long
 * stretch inside MPI or outside, and count the short stretches since then with that one. */
static int64_t processor_time(void) {
    static int64_t last;
    int64_t before = last;
    last = now(CLOCK_THREAD_CPUTIME_ID);
    return last - before;
}

/* Only the thread that called MPI_Init is followed. The others are counted. */
static int block(const Use *use, Function next, int operation_count) {
    if (!is_main_thread) {
        ADD(trace->other_threads, 1);
        int result = call_with(next, use->arguments);
        ADD(trace->other_threads, -1);
        return result;
    }
    trace->operation_count = operation_count;
    trace->waits_for_any = use->call->kind == WAIT_ANY;
    trace->entered_at = now(CLOCK_MONOTONIC);
    if (trace->entered_at - trace->left_at > LONG_STRETCH)
        trace->processor_outside += processor_time();
    __atomic_store_n(&trace->call, use->number, __ATOMIC_RELEASE);
    int result = call_with(next, use->arguments);
    trace->left_at = now(CLOCK_MONOTONIC);
    __atomic_store_n(&trace->call, call_none, __ATOMIC_RELEASE);
    trace->time_inside += trace->left_at - trace->entered_at;
    if (trace->left_at - trace->entered_at > LONG_STRETCH) processor_time();
    trace->calls++;
    return result;
}

static int work(const Use *use, Function next, Operation *operations) {
    const Call *call = use->call;
    int count = describe(use, operations);
    for (int index = 0; index < count && call->kind == WORK && !call->only_looks; index++)
        tally(operations[index]);
    /* A request has room for one operation, and either half of an Isendrecv may be unfinished. */
    Operation first = count == 2 ? (Operation){UNKNOWN, use->number} : operations[0];
    int result = call->request ? call_with(next, use->arguments) : block(use, next, count);
    if (result && !use->is_fortran) return result;
    if (call->request)
        *entry_of(request_at(use, 0)) = (Request){request_at(use, 0), call->kind == PLAN, first};
    Word made = call->new_comm && first.role == JOINS ? comm_behind(use, call->new_comm) : 0;
    if (made && made != null_comm)
        add_comm((MPI_Comm)made, (uint64_t)first.comm << 32 ^ first.tag, use->number);
    return result;
}

static int follow(const Use *use, Function next) {
    Operation own[OPERATIONS];
    Operation *operations = is_main_thread ? trace->operations : own;
    switch (use->call->kind) {
    case WORK:
    case PLAN:
        return work(use, next, operations);
    case WAIT_ALL:
    case WAIT_ANY:
        return block(use, next, collect(use, operations));
    case POLL: {
        int result = call_with(next, use->arguments);
        trace->polled_at = now(CLOCK_MONOTONIC_COARSE);
        bool may_have_taken = use->call->found && (use->is_fortran || !result);
        if (may_have_taken && *(int *)argument(use, use->call->found) && describe(use, own))
            tally(own[0]);
        return result;
    }
    case START:
        start_requests(use);
        break;
    case CANCEL:
        trace->has_lost_count = true;
        break;
    case FREE_COMM: {
        Comm *comm = comm_of(comm_behind(use, use->call->comm));
        /* Its entry stays until the slot is needed. */
        if (comm) comm_handles[comm - trace->comms] = 0;
        break;
    }
    case FINALIZE: {
        Trace *last = trace;
        REAL(PMPI_Group_free)(&world_group);
        last->entered_at = now(CLOCK_MONOTONIC);
        last->state = FINALIZING;
        trace = NULL;
        int result = call_with(next, use->arguments);
        last->state = FINISHED;
        return result;
    }
    default:
        break;
    }
    return call_with(next, use->arguments);
}

/* Becoming the rank */

static bool find_constants(MPI_Comm *world) {
#ifdef OPEN_MPI
    /* The program's own copies come first, if it has any. */
#define OBJECT(name) (dlsym(RTLD_DEFAULT, name) ?: find(name))
    *world = OBJECT("ompi_mpi_comm_world");
    null_comm = (Word)OBJECT("ompi_mpi_comm_null");
    null_request = (Word)OBJECT("ompi_request_null");
    comm_of_fortran = find("PMPI_Comm_f2c"), request_of_fortran = find("PMPI_Request_f2c");
    return *world && null_comm && null_request && comm_of_fortran && request_of_fortran;
#elif defined(MPICH) && !defined(MPI_ABI)
    *world = MPI_COMM_WORLD;
    null_comm = HANDLE(MPI_COMM_NULL), null_request = HANDLE(MPI_REQUEST_NULL);
    Dl_info library;
    void *function = find("PMPI_Comm_group");
    if (!function || !dladdr(function, &library) || strstr(library.dli_fname, "libmpi_abi"))
        return false;
    return !find("ompi_mpi_comm_world") && find("MPIR_Dup_fn");
#else
#error "this MPI is of neither MPICH's family nor Open MPI's"
#endif
}

/* The variable has this rank, the job's size, and the path of the memory. */
static void attach(void) {
    const char *variable = getenv("_RANKGUARD_TRACE");
    int rank, size, path_at, own_rank, own_size, is_initialized = 0;
    if (trace || !variable || sscanf(variable, "%d %d %n", &rank, &size, &path_at) != 2) return;
    int fd = open(variable + path_at, O_RDWR | O_CLOEXEC);
    if (fd < 0) return;
    /* The lock lasts as long as the mapping, and keeps out any MPI program that the rank starts. */
    bool is_free = !flock(fd, LOCK_EX | LOCK_NB) && lseek(fd, 0, SEEK_END) == sizeof(Trace);
    Trace *shared = MAP_FAILED;
    if (is_free) shared = mmap(NULL, sizeof(Trace), PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    close(fd);
    if (shared == MAP_FAILED) return;
    MPI_Comm world;
    if (!find_constants(&world)) {
        shared->state = MISFIT;
    } else if (!REAL(PMPI_Initialized)(&is_initialized) && is_initialized) {
        REAL(PMPI_Comm_rank)(world, &own_rank), REAL(PMPI_Comm_size)(world, &own_size);
        if (own_rank == rank && own_size == size) {
            memset(shared, 0, sizeof(Trace)); /* a script may have run another program before */
            for (int number = 0; number < CALL_COUNT; number++)
                strcpy(shared->names[number], calls[number].name);
            trace = shared, is_main_thread = true;
            REAL(PMPI_Comm_group)(world, &world_group);
            add_comm(world, 0, call_none);
            shared->began_at = now(CLOCK_MONOTONIC);
            shared->thread = syscall(SYS_gettid);
            shared->state = RUNNING;
            return;
        }
    }
    munmap(shared, sizeof(Trace));
}

static int pass(int number, bool is_fortran, const char *symbol, Function *next,
                const Word *arguments) {
    /* A library that is older than our header has no _c forms, and programs test for them. */
    if (!*next && !(*next = find(symbol)) && !is_fortran) *next = find(calls[number].name);
    if (!*next) return MPI_ERR_OTHER;
    if (is_inside || !(trace || calls[number].kind == INIT)) return call_with(*next, arguments);
    is_inside = true; /* Fortran's functions call C's, and some of those call others */
    Use use = {number, &calls[number], arguments, is_fortran};
    int result = trace ? follow(&use, *next) : call_with(*next, arguments);
    if (calls[number].kind == INIT) attach();
    is_inside = false;
    return result;
}

/* No call has more than 13 arguments. Words past a call's last are passed on, and never used. */
#define DEFINE(symbol, Name, is_fortran) \
    int our_##symbol(WORDS) __asm__(#symbol); \
    int our_##symbol(Word a, Word b, Word c, Word d, Word e, Word f, Word g, Word h, Word i, \
                     Word j, Word k, Word l, Word m) { \
        static Function next; \
        return pass(call_##Name, is_fortran, #symbol, &next, \
                    (Word[]){a, b, c, d, e, f, g, h, i, j, k, l, m}); \
    }
#define IN_EACH_LANGUAGE(Name, lower, ...) \
    DEFINE(MPI_##Name, Name, false) DEFINE(mpi_##lower##_, Name, true) \
    DEFINE(mpi_##lower##_f08_, Name, true) DEFINE(mpi_##lower##_f08ts_, Name, true)
#define WITH_A_LARGE_COUNT(Name, ...) DEFINE(MPI_##Name##_c, Name, false)

CALLS(IN_EACH_LANGUAGE)
#if MPI_VERSION >= 4
CALLS_WITH_A_COUNT(WITH_A_LARGE_COUNT)
#endif
