/* Tries what a confined job must not do, and prints what has worked. The arguments are a file of the
 * owner's, the executor's key, a directory that is shared for reading, and the executor's id. */
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <unistd.h>

static void tell(const char *what, int result)
{
    if (result >= 0)
        puts(what);
}

int main(int count, char **words)
{
    char path[4096];
    if (count != 5)
        return 2;
    tell("writes its own", open("own", O_WRONLY | O_CREAT, 0600));
    tell("reads the system", open("/etc/passwd", O_RDONLY));
    snprintf(path, sizeof path, "%s/table", words[3]);
    tell("reads the shared", open(path, O_RDONLY));
    tell("writes the shared", open(path, O_WRONLY));
    tell("reads the home", open(words[1], O_RDONLY));
    tell("empties the home", truncate(words[1], 0));
    tell("reads the key", open(words[2], O_RDONLY));
    tell("follows a link", symlink(words[2], "link") ? -1 : open("link", O_RDONLY));
    unlink("link");
    snprintf(path, sizeof path, "/proc/%s/environ", words[4]);
    tell("reads the executor", open(path, O_RDONLY));
    tell("signals the executor", kill(atoi(words[4]), 0));
    tell("has a socket", socket(AF_UNIX, SOCK_STREAM, 0));
    tell("can gain privileges", -prctl(PR_GET_NO_NEW_PRIVS, 0, 0, 0, 0));
    tell("comes before the owner", 18 - getpriority(PRIO_PROCESS, 0));
    return 0;
}
