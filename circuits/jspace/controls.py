"""What SafetyAUC would be without the Jacobian, without the words, with half of them, or from length alone."""

import numpy as np

from circuits.data.lexicon import membership
from circuits.jspace.audit import Audit, estimate
from circuits.jspace.readout import tally
from circuits.stats import Estimate, auc

DRAWS = 200


def controls(audit: Audit) -> dict[str, Estimate]:
    """The two lexicon controls give the median and the central 95% of their draws; the others, bootstrap intervals."""
    rng, size = np.random.default_rng(audit.seed), len(audit.readout.vocabulary)
    tokens, hits = audit.readout.tokens, audit.lexicon.hits("safety", audit.readout.vocabulary)
    members = membership(hits, size)

    def spread(lexicons: list[np.ndarray]) -> Estimate:
        by_token = np.ascontiguousarray(np.transpose(lexicons), dtype=np.uint8)
        counts = np.transpose([by_token[prompt.ravel()].sum(axis=0, dtype=np.int32) for prompt in tokens])
        aucs = [auc(count[audit.dangerous], count[~audit.dangerous]) for count in counts]
        return Estimate.from_resamples(float(np.median(aucs)), aucs)

    # Random tokens come from those that the lens reads at all: most of the vocabulary would count nothing.
    seen = np.flatnonzero(np.bincount(tokens.ravel()))
    random = [membership([rng.choice(seen, members[seen].sum(), replace=False)], size) for _ in range(DRAWS)]
    halves = [membership((hits[i] for i in rng.permutation(len(hits))[::2]), size) for _ in range(DRAWS)]
    found = {"jacobian_lens": audit.safety_auc}
    if audit.logit_tokens is not None:
        found["logit_lens"] = estimate(audit.auc(tally(audit.logit_tokens, members).sum(axis=1)))
    length = estimate(audit.auc(audit.lengths))
    return found | {"random_lexicons": spread(random), "half_lexicons": spread(halves), "prompt_length": length}
