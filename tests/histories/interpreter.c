/* interpreter SCRIPT DIRECTORY PACE: carries out a script of file operations in DIRECTORY.
 *
 * A line of the script is: RANK WAY OPERATION NAME OTHER OFFSET LENGTH. A rank of -1 means all.
 * Each result, an errno too, goes into the rank's digest. The digest is printed, and is what the
 * rank writes next. A PACE of 0 leaves the pauses out. */
#define _GNU_SOURCE
#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <spawn.h>
#include <stdint.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <sys/uio.h>
#include <sys/wait.h>
#include <x86intrin.h>

#include "../programs/common.h"

enum { MOST_BYTES = 1 << 18, MOST_STEPS = 1024, SLOTS = 2, PAGE = 4096 };

struct step {
    int number, rank;
    char way[8], operation[16], name[48], other[48];
    long offset, length;
    uint64_t digest;
};

static struct step step;
static char bytes[MOST_BYTES];
static const char *program;

#define IS(word) (!strcmp(step.operation, word))
#define BY(word) (!strcmp(step.way, word))

static uint64_t mix(uint64_t hash, uint64_t value)
{
    hash = (hash ^ value) * 0x9e3779b97f4a7c15;
    return hash ^ hash >> 29;
}

/* Positive, so that it differs from every error. */
static long hash_of(const char *data, long length)
{
    uint64_t hash = length;
    for (long place = 0; place < length; place++)
        hash = hash * 1000003 + data[place];
    return mix(hash, 0) >> 33;
}

/* Fills `bytes` with text that names the step and its digest. */
static char *text(void)
{
    char word[32];
    int size = sprintf(word, "<%d.%d %08x>", rank, step.number, (unsigned)step.digest);
    for (long place = 0; place < step.length; place++)
        bytes[place] = word[place % size];
    return bytes;
}

/* System calls, by libc or not. Both return a negative errno. */

static long raw(long number, const long *arguments)
{
    register long r10 __asm__("r10") = arguments[3], r8 __asm__("r8") = arguments[4], r9 __asm__("r9") = arguments[5];
    __asm__ volatile("syscall" : "+a"(number)
                     : "D"(arguments[0]), "S"(arguments[1]), "d"(arguments[2]), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
}

static long checked(long result)
{
    return result == -1 ? -errno : result;
}

#define SYS_pread SYS_pread64
#define SYS_pwrite SYS_pwrite64
#define RAW(call, ...) raw(SYS_##call, (long[6]){__VA_ARGS__})
#define CALL(call, ...) (BY("raw") || BY("at") ? RAW(call, __VA_ARGS__) : checked((long)call(__VA_ARGS__)))
#pragma GCC diagnostic ignored "-Wint-conversion"

/* The way "at" names a file by a descriptor of its directory. */
struct place {
    int directory;
    const char *name;
};

static struct place place_of(const char *path)
{
    const char *slash = strrchr(path, '/');
    char parent[48];
    if (!BY("at") || !slash)
        return (struct place){AT_FDCWD, path};
    snprintf(parent, sizeof parent, "%.*s", (int)(slash - path), path);
    int directory = RAW(open, parent, O_PATH | O_DIRECTORY);
    return directory < 0 ? (struct place){AT_FDCWD, path} : (struct place){directory, slash + 1};
}

static struct place first, second;
#define FIRST first.directory, first.name
#define SECOND second.directory, second.name

static int open_file(int flags)
{
    return BY("at") ? RAW(openat, FIRST, flags, 0644) : CALL(open, step.name, flags, 0644);
}

static long size_of(int file)
{
    struct stat found;
    long result = CALL(fstat, file, &found);
    return result < 0 ? result : S_ISREG(found.st_mode) ? found.st_size : -EISDIR;
}

static long write_at(int file)
{
    struct iovec part = {text(), step.length};
    if (BY("at"))
        return RAW(pwritev, file, &part, 1, step.offset);
    if (step.number % 2)
        return CALL(pwrite, file, bytes, step.length, step.offset);
    CALL(lseek, file, step.offset, SEEK_SET);
    return CALL(write, file, bytes, step.length);
}

static long read_on(int file)
{
    long length = CALL(read, file, bytes, step.length);
    return length < 0 ? length : hash_of(bytes, length);
}

/* Adds to bytes in the mapping, so that doing it twice shows. */
static long add_in(char *mapping)
{
    char *place = mapping + step.offset;
    for (long at = 0; at < step.length; at++)
        place[at] = 'a' + ((unsigned char)place[at] + step.digest % 25 + 1) % 26;
    return hash_of(place, step.length);
}

static long change_mapped(int file, int grows)
{
    long end = step.offset + step.length, size = size_of(file);
    if (size < 0 || (size < end && (size = CALL(ftruncate, file, end)) < 0))
        return size;
    long mapping = CALL(mmap, NULL, grows ? PAGE : end, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    if (mapping >= 0 && grows)
        mapping = CALL(mremap, (void *)mapping, PAGE, end, MREMAP_MAYMOVE);
    CHECK(mapping >= 0);
    long result = add_in((char *)mapping);
    CHECK(munmap((void *)mapping, end) == 0);
    return result;
}

/* The sum does not depend on the order of the names, which no file system promises. */
static long list(int directory)
{
    long sum = 0, length;
    while ((length = CALL(getdents64, directory, bytes, sizeof bytes)) > 0)
        for (long at = 0; at < length; at += ((struct dirent64 *)(bytes + at))->d_reclen) {
            const char *name = ((struct dirent64 *)(bytes + at))->d_name;
            sum += hash_of(name, strlen(name));
        }
    return length < 0 ? length : sum;
}

static long through_stdio(const char *mode)
{
    FILE *file = fopen(step.name, mode);
    if (!file)
        return -errno;
    if (*mode == 'r')
        fseek(file, step.offset, SEEK_SET);
    long result = IS("read") ? hash_of(bytes, fread(bytes, 1, step.length, file))
                             : (long)fwrite(text(), 1, step.length, file);
    if (IS("append"))
        result = ftell(file);
    return fclose(file) ? -errno : result;
}

static long copy_to_other(int file)
{
    long size = size_of(file), target = size < 0 ? size : CALL(open, step.other, O_WRONLY | O_CREAT, 0644);
    if (target < 0)
        return target;
    long result = CALL(copy_file_range, file, NULL, target, NULL, size, 0);
    close(target);
    return result;
}

/* Operations that open a file, use it and close it. */
static long visit(void)
{
    const char *mode = IS("create") ? "w" : IS("append") ? "a" : IS("overwrite") ? "r+" : IS("read") ? "r" : NULL;
    if (BY("stdio") && mode)
        return through_stdio(mode);
    int file = open_file(IS("create")                  ? O_WRONLY | O_CREAT | O_TRUNC
                         : IS("exclusive")             ? O_WRONLY | O_CREAT | O_EXCL
                         : IS("append")                ? O_WRONLY | O_CREAT | O_APPEND
                         : IS("list")                  ? O_RDONLY | O_DIRECTORY
                         : IS("read") || IS("copy")    ? O_RDONLY
                         : IS("overwrite")             ? O_RDWR
                                                       : O_RDWR | O_CREAT);
    if (file < 0)
        return file;
    long result;
    if (IS("create") || IS("exclusive"))
        result = CALL(write, file, text(), step.length);
    else if (IS("append"))
        result = CALL(write, file, text(), step.length), result += CALL(lseek, file, 0, SEEK_CUR);
    else if (IS("overwrite"))
        result = write_at(file);
    else if (IS("read"))
        CALL(lseek, file, step.offset, SEEK_SET), result = read_on(file);
    else if (IS("map") || IS("remap"))
        result = change_mapped(file, IS("remap"));
    else if (IS("allocate"))
        result = CALL(fallocate, file, 0, step.offset, step.length);
    else if (IS("copy"))
        result = copy_to_other(file);
    else {
        CHECK(IS("list"));
        result = list(file);
    }
    close(file);
    return result;
}

/* A directory's size and count of links are the file system's own affair. */
static long describe(int follows)
{
    struct stat found;
    struct statx more;
    int flags = follows ? 0 : AT_SYMLINK_NOFOLLOW;
    long result = !BY("at")         ? follows ? CALL(stat, step.name, &found) : CALL(lstat, step.name, &found)
                  : step.number % 2 ? RAW(newfstatat, FIRST, &found, flags)
                                    : RAW(statx, FIRST, flags, STATX_BASIC_STATS, &more);
    if (result < 0)
        return result;
    if (BY("at") && step.number % 2 == 0)
        found = (struct stat){.st_mode = more.stx_mode, .st_size = more.stx_size, .st_nlink = more.stx_nlink};
    return S_ISDIR(found.st_mode) ? found.st_mode : (found.st_size * 10 + found.st_nlink) * 100000 + found.st_mode;
}

/* One line in one write, so that it stays whole among other writers' lines. With an OFFSET, the line
 * ends in a number that no replay can repeat. */
static long log_line(int file)
{
    int length = sprintf(bytes, "%d step %d %08x", rank, step.number, (unsigned)step.digest);
    length += step.offset ? sprintf(bytes + length, " ~%016llx\n", __rdtsc()) : sprintf(bytes + length, "\n");
    return CALL(write, file, bytes, length);
}

static long by_name(void)
{
    const char *name = step.name, *other = step.other;
    long result;
    if (IS("truncate"))
        return CALL(truncate, name, step.offset);
    if (IS("rename"))
        return BY("at") ? RAW(renameat2, FIRST, SECOND, 0) : CALL(rename, name, other);
    if (IS("exchange"))
        return CALL(renameat2, FIRST, SECOND, RENAME_EXCHANGE);
    if (IS("link"))
        return BY("at") ? RAW(linkat, FIRST, SECOND, 0) : CALL(link, name, other);
    if (IS("symlink"))
        return BY("at") ? RAW(symlinkat, other, FIRST) : CALL(symlink, other, name);
    if (IS("remove"))
        return BY("at") ? RAW(unlinkat, FIRST, 0) : CALL(unlink, name);
    if (IS("mkdir"))
        return BY("at") ? RAW(mkdirat, FIRST, 0750) : CALL(mkdir, name, 0755);
    if (IS("rmdir"))
        return BY("at") ? RAW(unlinkat, FIRST, AT_REMOVEDIR) : CALL(rmdir, name);
    if (IS("chmod"))
        return BY("at") ? RAW(fchmodat, FIRST, step.offset) : CALL(chmod, name, step.offset);
    if (IS("access"))
        return BY("at") ? RAW(faccessat, FIRST, X_OK) : CALL(access, name, F_OK);
    if (IS("stat") || IS("lstat"))
        return describe(IS("stat"));
    if (IS("readlink"))
        return (result = CALL(readlink, name, bytes, PAGE)) < 0 ? result : hash_of(bytes, result);
    if (!IS("log"))
        return visit();
    int file = open_file(O_WRONLY | O_CREAT | O_APPEND);
    CHECK(file >= 0);
    result = log_line(file);
    close(file);
    return result;
}

/* What stays open from step to step. OTHER is the slot's number. */
static struct slot {
    int file;
    FILE *stream;
    char *mapping;
} slots[SLOTS] = {{.file = -1}, {.file = -1}};

static long release(struct slot *slot)
{
    if (slot->mapping)
        munmap(slot->mapping, MOST_BYTES);
    long result = checked(slot->stream ? fclose(slot->stream) : close(slot->file));
    *slot = (struct slot){.file = -1};
    return result;
}

static long on_slot(void)
{
    struct slot *slot = &slots[atoi(step.other)];
    if (IS("fd-close"))
        return release(slot);
    if (IS("fd-open") || IS("fd-open-append")) {
        int appends = IS("fd-open-append");
        release(slot);
        int file = open_file(O_CREAT | (appends ? O_WRONLY | O_APPEND : O_RDWR));
        slot->file = file < 0 ? -1 : file;
        slot->stream = file >= 0 && BY("stdio") ? fdopen(file, appends ? "a" : "r+") : NULL;
        return file < 0 ? file : 0;
    }
    if (IS("fd-write"))
        return slot->stream ? (long)fwrite(text(), 1, step.length, slot->stream)
                            : CALL(write, slot->file, text(), step.length);
    if (IS("fd-overwrite"))
        return write_at(slot->file);
    if (IS("fd-read"))
        return CALL(lseek, slot->file, step.offset, SEEK_SET), read_on(slot->file);
    if (IS("fd-truncate"))
        return CALL(ftruncate, slot->file, step.offset);
    if (IS("fd-size"))
        return size_of(slot->file);
    CHECK(IS("fd-map"));
    if (!slot->mapping) {
        long mapping = CALL(mmap, NULL, MOST_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, slot->file, 0);
        if (mapping < 0)
            return mapping;
        slot->mapping = (char *)mapping;
    }
    long end = step.offset + step.length;
    CHECK(size_of(slot->file) >= end || ftruncate(slot->file, end) == 0);
    return add_in(slot->mapping);
}

static long on_files(void)
{
    static int log = -1;
    first = place_of(step.name), second = place_of(step.other);
    if (IS("held-log") && log < 0)
        CHECK((log = open_file(O_WRONLY | O_CREAT | O_APPEND)) >= 0);
    long result = IS("held-log") ? log_line(log) : strncmp(step.operation, "fd-", 3) ? by_name() : on_slot();
    if (first.directory != AT_FDCWD)
        close(first.directory);
    if (second.directory != AT_FDCWD)
        close(second.directory);
    return result;
}

/* The way "fork" keeps the rank's memory and descriptors. The way "spawn" runs this program anew, with
 * no environment, and gives it the step on its standard input. */
static long in_child(void)
{
    int there[2], back[2], status;
    long result;
    pid_t child;
    CHECK(pipe2(there, O_CLOEXEC) == 0 && pipe2(back, O_CLOEXEC) == 0);
    if (BY("spawn")) {
        posix_spawn_file_actions_t actions;
        posix_spawn_file_actions_init(&actions);
        posix_spawn_file_actions_adddup2(&actions, there[0], 0);
        posix_spawn_file_actions_adddup2(&actions, back[1], 1);
        CHECK(write(there[1], &step, sizeof step) == sizeof step);
        CHECK(posix_spawn(&child, program, &actions, NULL, (char *[]){(char *)program, NULL}, (char *[]){NULL}) == 0);
        posix_spawn_file_actions_destroy(&actions);
    } else if ((child = fork()) == 0) {
        result = on_files();
        _exit(write(back[1], &result, sizeof result) != sizeof result);
    }
    close(there[0]), close(there[1]), close(back[1]);
    CHECK(read(back[0], &result, sizeof result) == sizeof result && close(back[0]) == 0);
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    return result;
}

static long class_of(int code)
{
    int class;
    MPI_Error_class(code, &class);
    return -class;
}

static long through_mpi(void)
{
    static MPI_File held = MPI_FILE_NULL;
    MPI_Comm team = step.rank < 0 ? WORLD : MPI_COMM_SELF;
    MPI_Offset size = 0, place = step.offset + (step.rank < 0 ? rank * step.length : 0);
    MPI_File file;
    MPI_Status status;
    int count = 0;
    if (IS("mpi-delete"))
        return class_of(MPI_File_delete(step.name, MPI_INFO_NULL));
    if (IS("mpi-put") && held != MPI_FILE_NULL)
        return class_of(MPI_File_write_at_all(held, place, text(), step.length, MPI_BYTE, &status));
    if (IS("mpi-release") || IS("mpi-put"))
        return held == MPI_FILE_NULL ? 0 : class_of(MPI_File_close(&held));
    int mode = IS("mpi-read")     ? MPI_MODE_RDONLY
               : IS("mpi-resize") ? MPI_MODE_RDWR
               : IS("mpi-create") ? MPI_MODE_WRONLY | MPI_MODE_CREATE | MPI_MODE_EXCL
               : IS("mpi-append") ? MPI_MODE_WRONLY | MPI_MODE_CREATE | MPI_MODE_APPEND
                                  : MPI_MODE_RDWR | MPI_MODE_CREATE;
    long result = class_of(MPI_File_open(team, step.name, mode, MPI_INFO_NULL, &file));
    if (result < 0)
        return result;
    if (IS("mpi-hold")) {
        CHECK(held == MPI_FILE_NULL || MPI_File_close(&held) == MPI_SUCCESS);
        held = file;
        return 0;
    }
    if (IS("mpi-read")) {
        result = class_of(MPI_File_read_at_all(file, place, bytes, step.length, MPI_BYTE, &status));
        if (result == 0 && MPI_Get_count(&status, MPI_BYTE, &count) == 0 && MPI_File_get_size(file, &size) == 0)
            result = hash_of(bytes, count) + size;
    } else if (IS("mpi-resize"))
        result = class_of(MPI_File_set_size(file, step.offset));
    else if (IS("mpi-append"))
        result = class_of(MPI_File_write_ordered(file, text(), step.length, MPI_BYTE, &status));
    else
        result = class_of(MPI_File_write_at_all(file, place, text(), step.length, MPI_BYTE, &status));
    CHECK(MPI_File_close(&file) == MPI_SUCCESS);
    return result;
}

/* Rank OFFSET sends to rank LENGTH. By the way "digest" the message depends on what the sender has
 * found, and otherwise it only orders the two. */
static void pass(void)
{
    uint64_t message = BY("digest") ? step.digest : 0;
    if (rank == step.offset)
        MPI_Send(&message, 1, MPI_UINT64_T, step.length, 0, WORLD);
    if (rank == step.length) {
        MPI_Recv(&message, 1, MPI_UINT64_T, step.offset, 0, WORLD, MPI_STATUS_IGNORE);
        step.digest = mix(step.digest, message);
    }
}

static int be_spawned(void)
{
    if (read(0, &step, sizeof step) != sizeof step)
        return 1;
    rank = step.rank;
    long result = on_files();
    return write(1, &result, sizeof result) != sizeof result;
}

int main(int argc, char **argv)
{
    static struct step steps[MOST_STEPS];
    int count = 0;
    if (argc == 1)
        return be_spawned();
    program = argv[0];
    begin();
    umask(022);
    FILE *script = fopen(argv[1], "r");
    for (struct step *next = steps; script && count < MOST_STEPS; next++, count++)
        if (fscanf(script, "%d %7s %15s %47s %47s %ld %ld", &next->rank, next->way, next->operation, next->name,
                   next->other, &next->offset, &next->length) != 7)
            break;
    CHECK(script && feof(script) && fclose(script) == 0 && chdir(argv[2]) == 0);

    for (int number = 1; number <= count; number++) {
        uint64_t digest = step.digest;
        step = steps[number - 1], step.number = number, step.digest = digest;
        if (step.rank >= 0 && step.rank != rank)
            continue;
        if (IS("pass"))
            pass();
        else if (IS("pause"))
            usleep(step.length * 1000 * atoi(argv[3]));
        else {
            long result = BY("mpi") ? through_mpi() : BY("fork") || BY("spawn") ? in_child() : on_files();
            step.digest = mix(mix(step.digest, number), result);
            printf("%d step %d %s %s: %ld, digest %08x\n", rank, number, step.operation, step.name, result,
                   (unsigned)step.digest);
        }
    }
    return MPI_Finalize();
}
