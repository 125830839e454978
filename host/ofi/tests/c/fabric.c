#include "fabric.h"

side_t a, b;

static struct {
    const char *name;
    void (*run)(void);
} cases[128];
static size_t case_count;

void add_case(const char *name, void (*run)(void)) {
    CHECK(case_count < COUNT(cases));
    cases[case_count].name = name;
    cases[case_count++].run = run;
}

struct fi_info *new_hints(void) {
    struct fi_info *hints = fi_allocinfo();
    hints->caps = FI_MSG | FI_TAGGED | FI_RMA | FI_ATOMIC | FI_DIRECTED_RECV | FI_MULTI_RECV | FI_HMEM;
    hints->ep_attr->type = FI_EP_RDM;
    hints->domain_attr->mr_mode = FI_MR_VIRT_ADDR | FI_MR_ALLOCATED | FI_MR_PROV_KEY | FI_MR_ENDPOINT;
    return hints;
}

static struct fid_cntr *counter(side_t *side, uint64_t kind) {
    struct fid_cntr *counter;
    OK(fi_cntr_open(side->domain, &(struct fi_cntr_attr){.wait_obj = FI_WAIT_UNSPEC}, &counter, NULL));
    OK(fi_ep_bind(side->ep, &counter->fid, kind));
    return counter;
}

void open_side(side_t *side, options_t options) {
    struct fi_info *hints = new_hints();
    hints->domain_attr->threading = options.threading ? options.threading : FI_THREAD_DOMAIN;
    hints->tx_attr->op_flags = options.tx_flags;
    OK(fi_getinfo(API, NULL, NULL, 0, hints, &side->info));
    fi_freeinfo(hints);
    OK(fi_fabric(side->info->fabric_attr, &side->fabric, NULL));
    OK(fi_domain(side->fabric, side->info, &side->domain, NULL));
    OK(fi_av_open(side->domain, &(struct fi_av_attr){.type = FI_AV_TABLE}, &side->av, NULL));
    struct fi_cq_attr queue = {.size = 2, .format = options.format ? options.format : FI_CQ_FORMAT_TAGGED, .wait_obj = FI_WAIT_UNSPEC};
    OK(fi_cq_open(side->domain, &queue, &side->cq, NULL));
    OK(fi_endpoint(side->domain, side->info, &side->ep, CONTEXT(ENDPOINT)));
    EQUAL(fi_enable(side->ep), -FI_ENOAV);
    OK(fi_ep_bind(side->ep, &side->av->fid, 0));
    EQUAL(fi_enable(side->ep), -FI_ENOCQ);
    side->sent = NULL;
    if (options.has_two_queues) OK(fi_cq_open(side->domain, &queue, &side->sent, NULL) || fi_ep_bind(side->ep, &side->sent->fid, FI_SEND));
    OK(fi_ep_bind(side->ep, &side->cq->fid, (side->sent ? 0 : FI_SEND) | FI_RECV | options.bind_flags));
    side->reads = counter(side, FI_READ), side->writes = counter(side, FI_WRITE);
    side->sends = side->receives = NULL;
    if (options.bind_flags) side->sends = counter(side, FI_SEND), side->receives = counter(side, FI_RECV);
    EQUAL(fi_tinject(side->ep, NULL, 0, 0, 0), -FI_EOPBADSTATE);
    OK(fi_enable(side->ep));
    side->name_length = options.name_room;
    if (!options.name_room) EQUAL(fi_getname(&side->ep->fid, NULL, &side->name_length), -FI_ETOOSMALL);
    CHECK(side->name_length <= sizeof side->name);
    OK(fi_getname(&side->ep->fid, side->name, &side->name_length));
}

void close_side(side_t *side) {
    if (!side->ep) return;
    struct fid_cntr *counters[] = {side->sends, side->receives, side->reads, side->writes};
    OK(fi_close(&side->ep->fid));
    for (size_t i = 0; i < COUNT(counters); i++)
        if (counters[i]) OK(fi_close(&counters[i]->fid));
    OK(fi_close(&side->cq->fid));
    if (side->sent) OK(fi_close(&side->sent->fid));
    OK(fi_close(&side->av->fid));
    OK(fi_close(&side->domain->fid));
    OK(fi_close(&side->fabric->fid));
    fi_freeinfo(side->info);
    side->ep = NULL;
}

fi_addr_t insert(side_t *side, const char *name) {
    fi_addr_t address;
    EQUAL(fi_av_insert(side->av, name, 1, &address, 0, NULL), 1);
    return address;
}

void open_pair(options_t options) {
    open_side(&a, options), open_side(&b, options);
    for (side_t **side = (side_t *[]){&a, &b, NULL}; *side; side++) {
        EQUAL(insert(*side, a.name), A);
        EQUAL(insert(*side, b.name), B);
    }
}

struct fid_ep *sibling(void) {
    struct fid_ep *ep;
    OK(fi_endpoint(a.domain, a.info, &ep, NULL) || fi_ep_bind(ep, &a.av->fid, 0));
    OK(fi_ep_bind(ep, &a.cq->fid, FI_SEND | FI_RECV) || fi_enable(ep));
    return ep;
}

struct fid_mr *expose(side_t *side, void *memory, size_t length, uint64_t access) {
    struct fid_mr *region;
    OK(fi_mr_reg(side->domain, memory, length, access, 0, 0, 0, &region, NULL));
    OK(fi_mr_bind(region, &side->ep->fid, 0));
    OK(fi_mr_enable(region));
    return region;
}

void progress(void) {
    if (a.ep) fi_cntr_read(a.reads);
    if (b.ep) fi_cntr_read(b.reads);
}

static ssize_t next(side_t *side, struct fi_cq_tagged_entry *entry) {
    ssize_t status;
    while ((status = fi_cq_read(side->cq, entry, 1)) == -FI_EAGAIN)
        for (side_t **other = (side_t *[]){&a, &b, NULL}; *other; other++)
            if (*other != side && (*other)->ep) fi_cq_read((*other)->cq, NULL, 0);
    return status;
}

struct fi_cq_tagged_entry success(side_t *side, int context) {
    struct fi_cq_tagged_entry entry = {0};
    EQUAL(next(side, &entry), 1);
    EQUAL(entry.op_context, CONTEXT(context));
    return entry;
}

struct fi_cq_err_entry failure(side_t *side, int context, int code) {
    struct fi_cq_err_entry error = {0};
    EQUAL(next(side, &(struct fi_cq_tagged_entry){0}), -FI_EAVAIL);
    EQUAL(fi_cq_readerr(side->cq, &error, 0), 1);
    EQUAL(error.op_context, CONTEXT(context));
    EQUAL(error.err, code);
    return error;
}

void expect_nothing(side_t *side) {
    for (int i = 0; i < 10; i++) {
        usleep(2000), progress();
        EQUAL(fi_cq_read(side->cq, &(struct fi_cq_tagged_entry){0}, 1), -FI_EAGAIN);
    }
}

void expect_nothing_alone(side_t *side) {
    for (int i = 0; i < 20; i++) usleep(1000), EQUAL(fi_cq_read(side->cq, &(struct fi_cq_tagged_entry){0}, 1), -FI_EAGAIN);
}

int main(int argc, char **argv) {
    for (int argument = 1; argument < argc; argument++) {
        int found = 0;
        for (size_t i = 0; i < case_count; i++) {
            if (strncmp(cases[i].name, argv[argument], strlen(argv[argument]))) continue;
            fprintf(stderr, "%s\n", cases[i].name);
            cases[i].run();
            close_side(&a), close_side(&b);
            found++;
        }
        CHECK(found);
    }
}
