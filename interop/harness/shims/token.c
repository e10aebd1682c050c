/* A PKCS#11 module that is REAL_MODULE, but with the limits of a small device: TOKEN_FLAGS are added to its token's
   flags, it allows MAX_SESSIONS, and a signature takes 20 ms. It writes each login to standard error. */
#include <dlfcn.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

typedef unsigned long word;
/* The places in CK_FUNCTION_LIST. */
enum { FINALIZE = 1, GET_TOKEN_INFO = 6, OPEN_SESSION = 12, LOGIN = 18, SIGN_INIT = 42, FUNCTIONS = 68 };
enum { CKF_WRITE_PROTECTED = 2, CKF_RW_SESSION = 2, CKR_SESSION_COUNT = 0xb1, CKR_TOKEN_WRITE_PROTECTED = 0xe2 };

static struct list {
    unsigned char version[2];
    void *functions[FUNCTIONS];
} *real, ours;
struct token_info {
    char names[96];
    word flags;
};
static atomic_ulong sessions;

#define REAL(place, ours) ((__typeof__(&ours))real->functions[place])

static word setting(const char *name) { return strtoul(getenv(name), NULL, 0); }

static word finalize(void *reserved) {
    sessions = 0;
    return REAL(FINALIZE, finalize)(reserved);
}

static word get_token_info(word slot, struct token_info *info) {
    word outcome = REAL(GET_TOKEN_INFO, get_token_info)(slot, info);
    info->flags |= setting("TOKEN_FLAGS");
    return outcome;
}

static word open_session(word slot, word flags, void *application, void *notify, word *session) {
    if (flags & CKF_RW_SESSION && setting("TOKEN_FLAGS") & CKF_WRITE_PROTECTED) {
        return CKR_TOKEN_WRITE_PROTECTED;
    }
    if (++sessions > setting("MAX_SESSIONS")) {
        fputs("token: too many sessions\n", stderr);
        return CKR_SESSION_COUNT;
    }
    return REAL(OPEN_SESSION, open_session)(slot, flags, application, notify, session);
}

static word login(word session, word user, void *pin, word length) {
    fputs("token: login\n", stderr);
    return REAL(LOGIN, login)(session, user, pin, length);
}

static word sign_init(word session, void *mechanism, word key) {
    usleep(20000);
    return REAL(SIGN_INIT, sign_init)(session, mechanism, key);
}

word C_GetFunctionList(struct list **list) {
    word (*get)(struct list **) = dlsym(dlopen(getenv("REAL_MODULE"), RTLD_NOW), "C_GetFunctionList");
    word outcome = get(&real);
    ours = *real;
    ours.functions[FINALIZE] = finalize;
    ours.functions[GET_TOKEN_INFO] = get_token_info;
    ours.functions[OPEN_SESSION] = open_session;
    ours.functions[LOGIN] = login;
    ours.functions[SIGN_INIT] = sign_init;
    *list = &ours;
    return outcome;
}
