/* Scenes with inotify. */
#include "scene.h"

#include <sys/inotify.h>

static int instance;

static void append(const char *path)
{
    int file = open(path, O_WRONLY | O_CREAT | O_APPEND, 0600);
    assert(write(file, "x", 1) == 1 && close(file) == 0);
}

static int comes(int watch, unsigned mask, const char *name)
{
    struct { struct inotify_event event; char name[16]; } room = {0};
    ssize_t len = sizeof room.event + (*name ? sizeof room.name : 0);
    return read(instance, &room, len) == len && room.event.wd == watch && room.event.mask == mask &&
           !strcmp(room.name, name);
}

static int is_quiet(void)
{
    return poll(&(struct pollfd){instance, POLLIN, 0}, 1, 0) == 0;
}

static int deep;

static void reader(void)
{
    assert(comes(deep, IN_CREATE, "new"));
}

/* It has none of the watched files open. It leaves them as they were, but for the directory's time. */
static void watches(void)
{
    instance = inotify_init();
    mkdir("a", 0700), mkdir("a/b", 0700), mkdir("a/b/c", 0700), append("a/file"), append("a/once");
    assert(symlink("file", "a/link") == 0);
    for (int i = 0; i < 5; i++) {
        int gone = inotify_add_watch(instance, "a", IN_CREATE);
        assert(inotify_rm_watch(instance, gone) == 0 && comes(gone, IN_IGNORED, ""));
    }
    deep = inotify_add_watch(instance, "a/b/c", IN_CREATE);
    int file = inotify_add_watch(instance, "a/file", IN_ATTRIB | IN_MODIFY);
    int once = inotify_add_watch(instance, "a/once", IN_ATTRIB | IN_ONESHOT);
    int link = inotify_add_watch(instance, "a/link", IN_MOVE_SELF | IN_DONT_FOLLOW);
    int far = inotify_add_watch(instance, "/usr/include/linux", IN_DELETE_SELF);
    assert(far > 0);
    pthread_t thread = blocked_in(SYS_read, reader);
    stop();
    append("a/b/c/new"), pthread_join(thread, NULL), unlink("a/b/c/new");
    chmod("a/file", 0600), chmod("a/once", 0600), chmod("a/once", 0600);
    assert(comes(file, IN_ATTRIB, "") && comes(once, IN_ATTRIB, "") && comes(once, IN_IGNORED, ""));
    rename("a/link", "a/moved");
    assert(comes(link, IN_MOVE_SELF, ""));
    rename("a/moved", "a/link");
    assert(comes(link, IN_MOVE_SELF, "") && is_quiet());
    assert(inotify_add_watch(instance, "/usr/include/linux", IN_DELETE_SELF) == far);
    assert(inotify_add_watch(instance, "a", IN_CREATE) == far + 1);
}

static void queued(void)
{
    instance = inotify_init();
    int watch = inotify_add_watch(instance, ".", IN_CREATE);
    append("new");
    stop();
    assert(comes(watch, IN_CREATE, "new"));
}

static void nameless(void)
{
    instance = inotify_init();
    int file = creat("gone", 0600);
    inotify_add_watch(instance, "gone", IN_MODIFY), unlink("gone");
    stop();
    close(instance), close(file);
}

static void single(void)
{
    instance = inotify_init();
    append("file");
    int watch = inotify_add_watch(instance, "file", IN_ATTRIB);
    stop();
    chmod("file", 0600);
    assert(comes(watch, IN_ATTRIB, "") && is_quiet());
}

/* The test says what it has changed while the process was dead. */
static void missed(void)
{
    instance = inotify_init1(IN_NONBLOCK);
    mkdir("inbox", 0700), append("log");
    int log = inotify_add_watch(instance, "log", IN_MODIFY);
    int inbox = inotify_add_watch(instance, "inbox", IN_CREATE);
    const char *changed = stop();
    if (!strcmp(changed, "log"))
        assert(comes(log, IN_MODIFY, ""));
    if (!strcmp(changed, "inbox"))
        assert(comes(-1, IN_Q_OVERFLOW, ""));
    assert(is_quiet() && fcntl(instance, F_GETFL) & O_NONBLOCK);
    append("inbox/own"), unlink("inbox/own");
    assert(comes(inbox, IN_CREATE, "own") && is_quiet());
}

int main(int count, char **words)
{
    const struct scene scenes[] = {
        {"watches", watches}, {"queued", queued}, {"nameless", nameless}, {"missed", missed},
        {"single", single},
    };
    return count < 2 || play(scenes, words);
}
