/* Registers the operators. */
#include "ort_api.h"

const OrtEntry *ort_table;
extern const OrtOperator PAGED_ATTENTION, MATMUL_CHAIN, EXPERTS, DELTA_NET, LAUNCH;

/* build.py defines it, so that Python can tell a library that was built from other sources. */
EXPORT const char warmturn_source_hash[] = SOURCE_HASH;

/* The runtime only borrows the domain, so one lives as long as the library. */
EXPORT OrtStatus *RegisterCustomOps(OrtOptions *options, const OrtApiBase *base) {
    static OrtDomain *domain;
    ort_table = base->table(ORT_ABI_VERSION);
    if (!domain) {
        TRY(ort_new_domain("warmturn", &domain));
        TRY(ort_add_operator(domain, &PAGED_ATTENTION));
        TRY(ort_add_operator(domain, &MATMUL_CHAIN));
        TRY(ort_add_operator(domain, &EXPERTS));
        TRY(ort_add_operator(domain, &DELTA_NET));
        TRY(ort_add_operator(domain, &LAUNCH));
    }
    return ort_add_domain(options, domain);
}
