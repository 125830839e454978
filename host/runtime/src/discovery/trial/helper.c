/* Tries one plugin in a child process, and prints the verdict: P (passed), O (it refused to
 * open), S (skipped), R (rejected) or U (it could not be tried), then the reason, or after P a line
 * for each limitation. The child does the risky part and this process only watches, so the verdict
 * does not depend on how the application treats its own children.
 *
 * Arguments: MILLISECONDS PLUGIN ENTRY LAYOUT_SYMBOL LAYOUT_CHECKER VENDOR, then any of
 * /PATH (a library to load first) and NAME=VALUE (a setting). */
#define _GNU_SOURCE
#include <dirent.h>
#include <dlfcn.h>
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stddef.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/prctl.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <time.h>
#include <unistd.h>

#include <memlane_plugin.h>

enum { LIMIT = 1, PLUGIN, ENTRY, LAYOUT_SYMBOL, LAYOUT_CHECKER, VENDOR, EXTRAS };

/* Shared with the child, so that it survives a crash. */
static struct { char verdict, stage[1024], reason[2048], limitations[4096]; } *page;
static char **arguments;
/* Where the verdict goes. */
static int report;
/* The process that waits for it. */
static pid_t application;

#define STAGE(...) snprintf(page->stage, sizeof page->stage, __VA_ARGS__)
#define REASON(...) snprintf(page->reason, sizeof page->reason, __VA_ARGS__)
#define OFFERS(table, entry) \
  ((table)->size >= offsetof(memlane_plugin_table_t, entry) + sizeof(void *) && (table)->entry)

static void host_log(void *host, memlane_plugin_log_level_t level, const char *message) {
  (void)host, (void)level, (void)message;
}

static void host_set_error(void *host, const char *message) {
  (void)host;
  REASON("%s", message ? message : "");
}

static const char *host_setting(void *host, const char *name) {
  (void)host;
  size_t length = strlen(name);
  for (char **extra = arguments + EXTRAS; *extra; extra++)
    if (!strncmp(*extra, name, length) && (*extra)[length] == '=') return *extra + length + 1;
  return NULL;
}

static uint64_t *host_counter(void *host, const char *name) {
  static uint64_t unread;
  (void)host, (void)name;
  return &unread;
}

/* Some limitations show only once the vendor library has started, which it may never elsewhere. */
static void keep_limitation(void *sink, const char *key, const char *value) {
  (void)sink;
  size_t used = strlen(page->limitations);
  if (key && value && !strcmp(key, "limitation"))
    snprintf(page->limitations + used, sizeof page->limitations - used, "%s\n", value);
}

/* The comparison needs Rust, so the `memlane` command does it, and prints any difference. */
static int layout_differs(void) {
  int ends[2];
  if (pipe2(ends, O_CLOEXEC)) return 0;
  pid_t checker = fork();
  if (checker == 0) {
    dup2(ends[1], STDOUT_FILENO);
    char *path = arguments[LAYOUT_CHECKER];
    execl(path, path, "plugin", "layout", arguments[PLUGIN], (char *)NULL);
    _exit(127);
  }
  close(ends[1]);
  ssize_t length = read(ends[0], page->reason, sizeof page->reason - 1);
  int status = 0;
  if (checker > 0) waitpid(checker, &status, 0);
  return length > 0 && WIFEXITED(status) && WEXITSTATUS(status) == 1;
}

static char try_plugin(void) {
  for (char **extra = arguments + EXTRAS; *extra; extra++) {
    if (**extra != '/') continue;
    STAGE("loading %s", *extra);
    dlopen(*extra, RTLD_LAZY | RTLD_LOCAL);
  }
  STAGE("being loaded");
  void *library = dlopen(arguments[PLUGIN], RTLD_NOW | RTLD_LOCAL);
  if (!library) return REASON("it cannot be loaded: %s", dlerror()), 'R';
  memlane_plugin_entry_t entry = (memlane_plugin_entry_t)dlsym(library, arguments[ENTRY]);
  if (!entry) return REASON("it lacks its entry point `%s`", arguments[ENTRY]), 'R';
  if (*arguments[LAYOUT_CHECKER] && dlsym(library, arguments[LAYOUT_SYMBOL]) && layout_differs())
    return 'R';

  STAGE("its tables were read");
  const memlane_plugin_table_t *table = entry();
  if (!table || !OFFERS(table, open)) return 'P'; /* The application names what is missing. */
  const void *parts[] = {
      OFFERS(table, transport) ? table->transport : NULL, OFFERS(table, memory) ? table->memory : NULL,
      OFFERS(table, copier) ? table->copier : NULL, OFFERS(table, sharing) ? table->sharing : NULL};
  for (size_t i = 0; i < sizeof parts / sizeof *parts; i++)
    if (parts[i]) (void)*(const volatile uint64_t *)parts[i];

  STAGE("being opened");
  static const memlane_plugin_host_table_t host = {
      .size = sizeof host, .log_level = MEMLANE_PLUGIN_LOG_ERROR, .log = host_log,
      .set_error = host_set_error, .setting = host_setting, .counter = host_counter};
  void *instance = NULL;
  /* A clean refusal may depend on the caller, so the application gets to hear it for itself. */
  if (table->open(&host, &instance) != MEMLANE_PLUGIN_OK) return 'O';

  STAGE("starting %s", arguments[VENDOR]);
  page->reason[0] = 0;
  memlane_plugin_status_t status = OFFERS(table, probe) ? table->probe(instance) : MEMLANE_PLUGIN_OK;
  if (status == MEMLANE_PLUGIN_NOT_FOUND) return *page->reason || REASON("there is no device"), 'S';
  if (status != MEMLANE_PLUGIN_OK) {
    char cause[512];
    snprintf(cause, sizeof cause, "%.500s", *page->reason ? page->reason : "no cause was given");
    return REASON("it failed while %s: %s", page->stage, cause), 'R';
  }
  STAGE("describing itself");
  if (OFFERS(table, describe)) table->describe(instance, NULL, keep_limitation);
  STAGE("being closed");
  if (OFFERS(table, close)) table->close(instance);
  return 'P';
}

static void run_child(void) {
  setpgid(0, 0);
  prctl(PR_SET_PDEATHSIG, SIGKILL);
  setrlimit(RLIMIT_CORE, &(struct rlimit){0, 0});
  close(report);
  sigset_t none;
  sigemptyset(&none);
  sigprocmask(SIG_SETMASK, &none, NULL);
  page->verdict = try_plugin();
  _exit(0);
}

/* Holding the application's sockets or pipes open would hide its death from its peers. */
static void close_inherited(void) {
  DIR *folder = opendir("/proc/self/fd");
  if (!folder) return;
  for (struct dirent *entry; (entry = readdir(folder));) {
    int fd = atoi(entry->d_name);
    if (fd > STDERR_FILENO && fd != dirfd(folder)) close(fd);
  }
  closedir(folder);
}

static long long milliseconds(void) {
  struct timespec now;
  clock_gettime(CLOCK_MONOTONIC, &now);
  return now.tv_sec * 1000LL + now.tv_nsec / 1000000;
}

/* Waits for the child's end without reaping it, so that its process group stays ours to kill. */
static int ended(pid_t child, long long limit, const sigset_t *signals, siginfo_t *end) {
  for (long long start = milliseconds(), left;;) {
    end->si_pid = 0;
    if (!waitid(P_PID, child, end, WEXITED | WNOHANG | WNOWAIT) && end->si_pid) return 1;
    if (getppid() != application) return 0;
    if ((left = limit - (milliseconds() - start)) <= 0) return 0;
    sigtimedwait(signals, NULL, &(struct timespec){left / 1000, left % 1000 * 1000000});
  }
}

static const char *signal_name(int number) {
  switch (number) {
#define NAME(signal) case signal: return #signal
    NAME(SIGSEGV); NAME(SIGBUS); NAME(SIGILL); NAME(SIGABRT); NAME(SIGFPE); NAME(SIGTRAP);
    NAME(SIGSYS); NAME(SIGKILL); NAME(SIGTERM);
    default: return "a signal";
  }
}

int main(int count, char **values) {
  if (count < EXTRAS) return 2;
  arguments = values;
  close_inherited();
  sigset_t signals;
  sigemptyset(&signals);
  sigaddset(&signals, SIGCHLD);
  signal(SIGCHLD, SIG_DFL);
  sigprocmask(SIG_BLOCK, &signals, NULL);
  /* The application's end only ends the wait, so that the child's whole group is still killed. */
  application = getppid();
  prctl(PR_SET_PDEATHSIG, SIGCHLD);
  /* A preloaded library may print. What it has printed precedes the mark, and the rest is lost. */
  report = fcntl(STDOUT_FILENO, F_DUPFD_CLOEXEC, STDERR_FILENO + 1);
  if (report < 0 || dup2(STDERR_FILENO, STDOUT_FILENO) < 0) return 2;
  /* From here on, silence counts against the plugin, so this must come before it can run. */
  dprintf(report, "\036memlane-trial\036");
  page = mmap(NULL, sizeof *page, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
  pid_t child = page == MAP_FAILED ? -1 : fork();
  if (child < 0) return dprintf(report, "U%s", strerror(errno)), 0;
  if (child == 0) run_child();

  siginfo_t end;
  int in_time = ended(child, atoll(arguments[LIMIT]), &signals, &end);
  kill(-child, SIGKILL);
  kill(child, SIGKILL);
  if (!in_time)
    dprintf(report, "Rit hung while %.1023s: no answer in %s ms (MEMLANE_TRIAL_TIMEOUT)", page->stage, arguments[LIMIT]);
  else if (end.si_code != CLD_EXITED)
    dprintf(report, "Rit crashed with %s (%s) while %.1023s", signal_name(end.si_status), strsignal(end.si_status), page->stage);
  else if (!page->verdict)
    dprintf(report, "Rit exited with status %d while %.1023s", end.si_status, page->stage);
  else if (page->verdict == 'P')
    dprintf(report, "P%.4095s", page->limitations);
  else
    dprintf(report, "%c%.2047s", page->verdict, page->reason);
  /* A child that is stuck inside a driver may never die. */
  if (ended(child, 500, &signals, &end)) waitpid(child, NULL, 0);
  close(report);
  return 0;
}
