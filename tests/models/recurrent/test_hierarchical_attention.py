import jax
import numpy as np

from kh_jax.layers.execution import Execution
from kh_jax.models.recurrent.attention import Source, hierarchical_attention


def equations_4_to_6(query, controls, words, keys):
    """One output word of one article. `words` holds a [length, width] array for each extract."""
    alpha = np.exp([control[-keys:] @ query[-keys:] for control in controls])
    alpha /= alpha.sum()
    context = 0
    for i, states in enumerate(words):
        beta = np.exp([state[-keys:] @ query[-keys:] for state in states])
        beta /= beta.sum()
        for j, state in enumerate(states):
            context += alpha[i] * beta[j] * state[:-keys]
    return context, alpha


def test_matches_the_papers_equations():
    random, keys = np.random.default_rng(0), 3
    lengths = np.array([[5, 1, 3, 2], [2, 0, 4, 0]])
    queries, controls, words = (
        random.normal(size=shape).astype(np.float32) for shape in [(3, 2, 2, 8), (2, 4, 8), (2, 4, 5, 8)]
    )
    source = Source(words[..., -keys:], words[..., :-keys], np.arange(5) < lengths[..., None])
    attend = jax.jit(hierarchical_attention, static_argnums=3)
    contexts, alphas = map(
        np.asarray, attend(queries[..., -keys:], controls[..., -keys:], source, Execution())
    )

    for place in np.ndindex(queries.shape[:-1]):
        row = place[1]
        real = np.flatnonzero(lengths[row])
        extracts = [words[row, i, : lengths[row, i]] for i in real]
        context, alpha = equations_4_to_6(queries[place], controls[row, real], extracts, keys)
        np.testing.assert_allclose(contexts[place], context, atol=1e-5)
        np.testing.assert_allclose(alphas[place][real], alpha, atol=1e-6)
