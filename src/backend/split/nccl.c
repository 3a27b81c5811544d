#include "backend/split/nccl.h"

static bool nccl_ok(const card_link *link, int code, error *err)
{
    return code == 0 || error_set(err, ERR_DEVICE, "NCCL failed: %s; NCCL_DEBUG=WARN shows more",
                                  link->library.GetErrorString(code));
}

bool card_link_open(split_job *job, card_link *out, error *err)
{
    const nccl_library *nccl = &out->library;
    nccl_id ids[MAX_RANKS] = {0};
    *out = (card_link){0};
    bool ok = nccl_library_load(&out->library, err) &&
              (job->rank > 0 || nccl_ok(out, nccl->GetUniqueId(&ids[0]), err));
    if (!job_agree(job, ok, err) || !job_gather(job, ids, sizeof *ids, err))
        return false;
    nccl_group group = NULL;
    ok = nccl_ok(out, nccl->CommInitRank(&group, job->n_ranks, ids[0], job->rank), err);
    out->group = ok ? group : NULL;
    if (job_agree(job, ok, err))
        return true;
    card_link_close(out, true);
    return false;
}

bool card_link_transfer(const card_link *link, const parcel *parcels, int n, void *stream,
                        error *err)
{
    const nccl_library *nccl = &link->library;
    if (!nccl_ok(link, nccl->GroupStart(), err))
        return false;
    int code = 0;
    for (const parcel *p = parcels; code == 0 && p < parcels + n; p++)
        code =
            p->sent
                ? nccl->Send(p->sent, p->size_bytes, NCCL_BYTES, p->peer, link->group, stream)
                : nccl->Recv(p->received, p->size_bytes, NCCL_BYTES, p->peer, link->group, stream);
    int end_code = nccl->GroupEnd();
    return nccl_ok(link, code ? code : end_code, err);
}

/* Destroying would wait for messages that will never come. */
void card_link_close(card_link *link, bool broken)
{
    if (link->group)
        (broken ? link->library.CommAbort : link->library.CommDestroy)(link->group);
    link->group = NULL;
}
