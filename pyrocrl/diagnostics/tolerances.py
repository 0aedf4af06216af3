"""The significance levels and the least effect sizes of every check.

With enough rows any flaw is significant. So most checks allow what chance would give at a significance level, plus an
effect too small to matter. A solver that must agree with a check reads its limit here too.
"""

# --- Significance levels. They are small because a report holds many tests.

# The chance that one test finds an effect where there is none.
SIGNIFICANCE = 1e-4
# The same, for a test that is repeated over labels or pairs of factors.
STRICT_SIGNIFICANCE = 1e-5
# Tests of independence are looser, within clusters and overall, since a miss there would be a false claim.
CLUSTER_SIGNIFICANCE = 1e-3
INDEPENDENCE_SIGNIFICANCE = 0.01
# The level of the lower bound on a factor's correlation with its measurements. Their noise lowers that already.
MEASURED_SIGNIFICANCE = 0.05

# --- The decoder

# The most structure in a polynomial's residuals, as a share of the signal.
EXPLAINED = 0.003
# The same for a network, which only approximates.
EXPLAINED_BY_NETWORK = 0.02
# The most variance that reconstructions may miss. An image's residuals always have structure.
LEFT_IN_IMAGES = 0.2
# The least share of signal in the variance of any direction of the factors.
MIN_SIGNAL = 0.5
# The least variance, over the noise's, of a direction that counts as left out, if chance would give less.
MIN_LEFT_OUT = 2.0
# How many times the lack of fit must grow with one factor fewer.
SPARE_RATIO = 2
# The share of the signal by which it must grow beyond that.
SPARE_MARGIN = 1e-4

# --- One factor

# The least correlation with the true factor that noise and the lack of fit must leave it.
MIN_FIDELITY = 0.9
# The least correlation between the predictions of its mean under a row's label, with and without the residuals.
MIN_KEPT_WIDENED = 0.98
# The posterior probability with which a factor must reach MIN_FRAME_FIDELITY, noise aside.
FRAME_CONFIDENCE = 0.9
# That leaves half of the promised error unspent, since the posterior takes kinds and targets as known.
MIN_FRAME_FIDELITY = 0.95

# --- Factors among nuisance

# The most of the white components above the noise that a polynomial may leave, if there is no nuisance.
MAX_LEFT = 0.3
# The least gain of a higher degree, in nats a cell. This much halves the residuals.
MIN_DEGREE_GAIN = 0.35
# The least gain of a curved reading of measured rows over a line, in nats a row.
MIN_READING_GAIN = 0.05
# The least negative fourth cumulant of a direction that counts as bounded. A uniform one has 1.2.
MIN_FLATNESS = 0.55
# The least divergence between labels, in nats beyond chance, of a direction that differs.
MIN_DIFFERENCE = 0.01
# The most of the control's variance that a factor may keep, on unseen rows, under two experiments that both pin it.
MAX_BLUR = 0.35
# The least gap between their levels, in standard deviations within them.
MIN_LEVEL_GAP = 3.0
# The least sum, over the labels, of the share of each one's shift that lies in a direction.
MIN_LABELS_WORTH = 0.5
# The least squared Wasserstein distance from a normal, beyond chance, of a direction that has a shape.
MIN_SHAPE = 0.005

# --- Any fit

# The least correlation of a factor with its match in another fit.
MIN_AGREEMENT = 0.9
# The fewest independent rows that show the shape of a factor's law.
MIN_INDEPENDENT_ROWS = 50
# The largest gap between a column's simulated and real means, in standard deviations.
MAX_SHIFT = 0.2
# The largest log ratio of their standard deviations.
MAX_LOG_RATIO = 0.25
# The standard errors allowed on top of MAX_SHIFT.
SHIFT_ERRORS = 4
# The standard errors, as normal rows would have them, allowed on top of MAX_LOG_RATIO.
RATIO_ERRORS = 6
# The least correlation of a factor of a user's own model with the one that the signatures found.
MIN_KEPT = 0.95
# The squared sine up to which two signatures mean the same direction: a correlation of 0.95.
SAME_DIRECTION = 0.1

# --- Independent support

# The longest tail of a bounded factor, over a normal's.
MAX_TAIL = 0.72
# The fewest rows in a corner, over those that independent factors would put there.
MIN_CORNER = 0.02
# The most joint IOSS of a bent chart that counts as filling its box, over that of its shuffled columns.
MAX_EMPTINESS = 1.2
# Failing that, the least log volume that its box must save over the one on its principal axes.
MIN_BOX_GAIN = 0.25
# The least growth in the log area of a pair's box when it is turned.
MIN_CONTRAST = 0.1

# --- Clusters and non-normal factors

# The least gain in likelihood, in nats a row, of clusters with their own spreads over those that share one.
MIN_MIXTURE_GAIN = 0.003
# The largest correlation of two factors within clusters, beyond chance.
MAX_CLUSTER_CORRELATION = 0.07
# The least loss of likelihood, in standard errors, when the ratio of two factors' variances is tied across clusters.
MIN_RATIO_CONTRAST = 2.0
# The largest squared correlation between polynomials of two factors' normal scores, beyond chance.
MAX_SCORE_DEPENDENCE = 0.001
# The least growth in a pair's dependence when it is turned, in standard errors.
MIN_TURN_CONTRAST = 3.0

# --- Interventions

# The least divergence from the control, in nats beyond chance, of a visible experiment.
MIN_EFFECT = 0.005
# The most of its variance that a pinned factor may keep.
MAX_PINNED = 0.25
# The most that an experiment may change other equations, in nats beyond chance.
MAX_LEAK = 0.02
# The share of the experiment's own effect that is allowed on top of MAX_LEAK.
LEAK_SHARE = 0.15
# The spread of the standardised weights that count as no edge. The decoder's errors leave as much.
NEGLIGIBLE_WEIGHT = 0.02
# The least share of experiments that move one factor alone, where shifts are all the evidence.
MIN_SINGLE_TARGETS = 0.5
# The largest R² beyond chance of a perfect intervention's target on its non-descendants.
MAX_DEPENDENCE = 0.1
# The least such R² that the solver takes for dependence.
MIN_DEPENDENCE = 0.02
# The least Kolmogorov-Smirnov distance from the control of a direction that has moved.
MIN_MOVE = 0.05
# The largest median kurtosis of factors that show edges. Uniform ones have 1.8, and normal ones 3.
BOUNDED = 2.8

# --- Domains and auxiliary labels

# The Kolmogorov-Smirnov distance beyond chance that an encoder's errors may give a stable factor.
MAX_LAW_GAP = 0.04
# The largest divergence of the stable block between domains, in nats beyond chance.
MAX_BLOCK_GAP = 0.03
# How far past the other domains' range a row must lie to be outside it, in standard deviations.
RANGE_SLACK = 0.15
# The largest share of a domain's rows, beyond chance, that may be outside.
MAX_OUTSIDE = 0.03
# The largest mean squared correlation of two factors within labels, beyond chance.
MAX_SQUARED_CORRELATION = 0.01
# Where no block is invariant, a stable direction may vary this many times as much as those that vary least.
ROUGH_SLACK = 4
# The most that it may then vary, as the variance of the domains' means over that within domains.
MAX_ROUGH_VARIATION = 0.5
# How many times the signal of the block that varies least another must have, to take its place.
SIGNAL_RATIO = 3
# The least share of the rows in labels that can be measured one by one, for the smaller labels to be left out.
MIN_POPULOUS = 0.7
# Sensors differ if the variance across the signal's subspace is this many times what is left once they are calibrated.
SENSOR_RATIO = 1.5
# The ratio that suffices if calibration also removes four or more directions from the signal.
SENSOR_RATIO_WITH_RANK = 1.03
# What calibrated sensors may still change in a stable direction, over their variance divided by the columns.
SENSOR_LEEWAY = 20
# The most that a polynomial may leave of calibrated rows, in multiples of their noise, for it to set the offsets.
MAX_SURFACE_MISFIT = 2.5

# --- Batches beside experiments

# The least share of a column's variance that the labels' own offsets must have to be removed.
MIN_OFFSET_SHARE = 1e-3
# The share of a factor's variance that batches may account for.
MAX_BATCH_SHARE = 0.1
# A factor with less of its variance within labels may be a batch.
MIN_WITHIN_SHARE = 0.05
# The divergence between two controls, beyond chance, at which they differ: that of a shift of a fifth of a deviation.
MAX_CONTROL_GAP = 0.02

# --- Pairs

# Pairs share a direction if its two views correlate by at least 1 minus this.
SHARED = 0.1
# The most that a shared direction may change, over the direction that changes most.
SHARED_RATIO = 0.1
# Changes are one at a time if the typical one has this share of its square on a single line.
ON_A_LINE = 0.95

# --- Regimes

# The least share of the steps in a regime that is used.
MIN_REGIME_SHARE = 0.005
# The least mean stay, in steps, of a rare regime. A glitch spoils its own step and the next.
MIN_RARE_DURATION = 3.0
# The least likelihood that merging two distinct regimes loses, in nats for each of their steps.
MIN_REGIME_GAIN = 0.03
# The largest share of the surprise in a switch, beyond chance, that the state may foretell.
MAX_FORESEEN = 0.1
# The least evidence, in nats for each cell, for which more lags, heavy tails or subjects are added.
MIN_FORM_GAIN = 0.01
# The same for which regimes that last are told apart by their rhythm, or by a quicker rhythm.
MIN_RHYTHM_GAIN = 0.02
# The most of a regime's variance that may lie between subjects.
MAX_IDENTITY = 0.7
# Two regimes may be one that is split by subject if their shares of each subject overlap by less than this.
MIN_SUBJECT_OVERLAP = 0.25
# The most that a residual, and its size, may correlate with those before, beyond chance.
MAX_MEMORY, MAX_BURSTS = 0.1, 0.03
# The bursts that cost regimes their verdict. A network's own errors leave weaker ones.
MAX_BURSTS_LEFT = 0.15
# The most of the residuals' variance that may lie between subjects.
MAX_OFFSETS = 0.05
# The most that regimes may explain of whether a reading repeats the last.
MAX_TIES = 0.2
# The expected share of false ones among the faint edges of a neural regime.
MAX_FALSE_EDGES = 0.05
# The least share of the way between two regimes' levels that the ten steps around a switch cover.
MIN_JUMP = 0.4
