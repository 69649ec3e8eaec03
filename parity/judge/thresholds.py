"""The numbers on which a verdict depends, each with where it came from.

A unit is one rounding unit of the dtype. `make bench-detection` measures what they catch, and what
they wrongly flag.
"""

from parity.judge.statistics import Distance

# --- Precision: the error in the job's dtype ---

# How many times the reference's own error the candidate's may be, in RMS and at its largest.
# Sound rewrites of an encoder block stayed under 3 and 4 in 16 bits, where a fault is often
# only a few times the rounding.
PRECISION_MULTIPLES = Distance(4, 6)
# Past this share of a limit the noise is measured, so that a margin near 1 is a real one.
NEAR = 0.7
# Within this share of the usual limit, a probe's trial needs no oracle. The difference of two sound
# results is 1.4 times the error of each, or 0.35 of the limit. A fault at the limit makes it 0.75.
PLAINLY_WITHIN = 0.7
# Whatever was usual, more goes to the oracle: 128 roundings in float32, and 8 in 16 bits.
MOST_USUAL_SHARE, MOST_USUAL_UNITS = 2.0**-17, 8
# Rounding grows with the length of a sum. Over 4,000 terms in float32 it reaches about this share.
GROSS_TRIAL_ROUNDING = 2.0**-19
# In rounding units, the RMS error of rounding a value.
ONE_ROUNDING = 0.42
# In a float16 job, the share of the reference's error that casts to bfloat16 may cause by
# themselves. One is only 8 times a float16 rounding, so it can hide under the precision limit.
BFLOAT16_SHARE = {
    # They may not cost more than all of the reference's own rounding. A small adapter costs less.
    "values": 1.0,
    # Positions and angles grow with the length, so what hides on a short input ruins a long one.
    # This is midway between one float16 rounding and the 1/64 of one that is left when a value
    # is soundly split into two bfloat16s.
    "tables": 0.125,
}
# A constant rounded to the job's dtype scales an output by at most one rounding unit, and a
# gradient, which passes it on the way in and on the way back, by a few.
SLOPE_UNITS = {"output": 1.0, "gradient": 3.0}
# Standard errors that a fitted slope may stray by chance: once in two million tensors.
SLOPE_SIGMAS = 5.0
# The largest of a billion normal values is six times their RMS, so ordinary tensors stay below.
OUTLIER_MULTIPLE = 10.0
# Rows and channels up to this many times the median are left as they are.
ORDINARY_ROW_MULTIPLE = 2.0
# Halfway, in bits, between float32's rounding and TF32's.
MOVED_BY_TF32 = 2.0**-17

# --- Noise: the reference's reruns ---

# Reruns before a near miss counts as a failure: of the reference, and with derived weights moved.
NOISE_RERUNS, STORED_ROUNDING_RERUNS = 6, 4
# Adding n terms one at a time costs this many rounding units of the sum, times the root of n: each
# step costs 0.42 units of a partial sum, and those average 0.7 of the whole.
LONG_SUM_UNITS = 0.3
# A tie is near within a few of the job's roundings, plus what a long float32 sum can lose.
NEAR_TIE_UNITS, NEAR_TIE_FLOAT32_UNITS = 4, 256
# An input is exact. Compared with a constant, only the constant's rounding and one more decide.
INPUT_TIE_UNITS = 3
# At the kinks of a large tensor rounding flips plenty, so the margin shrinks to flip about so many.
KINK_FLIPS = 16
# A choice that can be an output must flip wherever rounding could flip it. With this much more
# margin, six draws miss such a place once in 5,000 times.
CERTAIN_FLIP_MULTIPLE = 4
# A fused kernel may round a quantiser's input, and its scale, where the reference does not, or the
# other way round: a unit for each, and one for the result of their division.
QUANTISER_INPUT_UNITS = 3
# That moves an int8 code of 127 by up to this many steps.
MOST_INT8_STEPS = 2

# --- Quantised candidates ---

# How many times a textbook quantiser's error a candidate's may be. On an int8 layer another sound
# quantiser stood at 1.02, truncation at 1.9, and a zero point that is off by one at 3.5. A range
# of 7 steps in the place of 7.5 costs 1.07. The largest element scatters far more than the RMS.
QUANTISER_MULTIPLES = Distance(1.3, 3)
# Runs with the quantiser's errors under other signs, which show how much the effect varies; and the
# standard deviations allowed. With so few runs, chance passes that about once in 10,000 tensors.
QUANTISER_DRAWS, QUANTISER_SIGMAS = 9, 6.0

# --- Samplers ---

# The chance that two equal distributions are told apart, over all rows and tokens of a case.
SAMPLER_FALSE_ALARM = 1e-6
# By effort. With 2,048 draws, a token that has a chance of 2% and is never drawn is found.
SAMPLER_DRAWS = {"quick": 512, "normal": 2048, "thorough": 16384}

# --- Logic: the widened runs ---

# Float64 rounding, 1e-16, grown through a deep model. Below this share of the largest gradient,
# a gradient is zero in exact arithmetic.
FLOAT64_NOISE = 1e-11
# The same where the oracle is only float32: a hundred or so of its rounding units.
FLOAT32_NOISE = 1e-5
# An error in float64 that is this many times the one in float32 is made by float64 itself. It is
# the multiple that the limits allow for rounding.
FLOAT64_ONLY_MULTIPLE = 4.0
# Relative noise below which a widened run counts as having had float32, which a 16-bit job needs,
# or float64. Each lies midway, by ratio, between that format's error in a deep model and the
# rounding of the next narrower one.
FLOAT32_RUN_NOISE, FLOAT64_RUN_NOISE = 4e-5, 1e-10
# In rounding units, how much an exact run's error changes when its inputs move by half of one.
EXACT_RUN_UNITS = 16
# Two reruns settle a tensor of this many elements. A smaller one may repeat its error by chance,
# in five reruns about once in 10,000 times.
MANY_ELEMENTS, FEWEST_WIDE_RERUNS, MOST_WIDE_RERUNS = 64, 2, 5
# A hundred float64 rounding units: what is left of a gradient that is zero in exact arithmetic.
ZERO_GRADIENT = 1e-14

# --- The error that repeats ---

# In rounding units, for each of an element, its row and its tensor: in bfloat16, 2% in all. Values
# then round afresh, and a fault's effect stays much the same.
DITHER_UNITS = 3.0
# The least step, which in float32 settles each near tie afresh, and each step of a long sum.
LEAST_DITHER = 5e-3
# What may repeat of the candidate's error, as a share of the reference's whole error. In a trained
# Llama, sound 16-bit kernels reached 0.42, and the smallest of 40 faults 1.4.
REPEATABLE_SHARE = 0.75
# A fault in float32 is thousands of roundings, and the bias of a long sum is up to ten.
REPEATABLE_SHARE_32 = 12.0
# Rounding a result costs 0.4 units. A lone number, such as a loss, moves too little with the inputs
# to round afresh, and a few of its roundings may add up.
RESULT_UNITS, LONE_NUMBER_UNITS = 0.4, 3.0
# A merge of weights rounds its scale and its product. Five standard errors: once in two million.
MERGE_UNITS, WEIGHT_FACTOR_SIGMAS = 3.0, 5.0
# A token sent to another expert has an error far above this many times the median row's.
ROW_CAP = 4.0
# By the chi-squared bound of Laurent and Massart, chance passes this once in 100,000 tensors even
# if all of the noise lies in one direction, as it does in a loss.
REPEATS_BY_CHANCE = 30.0
# The reference's repeating rounding is one draw, and the candidate's another.
REFERENCE_REPEATS_MULTIPLE = 2.0
# A flipped choice changes a row by tens of percent, which widens the whole tensor's limit. A row
# that is off by less than this share, or by less than this many times the reference, is rounding.
WRONG_ROW_SHARE, WRONG_ROW_MULTIPLE = 0.05, 8.0
# After each of these numbers of runs, the tensors that are clearly sound are let go.
REPEAT_STAGES = (2, 5, 12)
# Shares of the limit. Below the first, an early estimate is taken as a pass; above the second, with
# five runs of a tensor that is not tiny, as a failure.
CLEARLY_SOUND, CLEARLY_WRONG, NOT_TINY = 0.8, 2.0, 64
# A folded weight has been through two or three roundings, each of 0.42 units in RMS.
DERIVED_WEIGHT_UNITS = 1.0

# --- Modules alone, and weights ---

# Two tensors are the same one if a quarter of their rows are this near. Rounding inherited through
# 30 layers of bfloat16 stays under 5%, and padded rows may hold anything.
SAME_ARGUMENT = 0.25
# Below a 5% change, assume a fault: rewrites that move a scale or a bias change a module by more.
MOVED_WORK = 0.05
# A slope is 1 for a fault and 0 for moved work. With this standard error they are five apart.
DECISIVE_STANDARD_ERROR = 0.2
# Two estimates of a deviation have at least this cosine if it is more than noise.
REPEATING_COSINE = 0.3
# What follows ignores a deviation, as a softmax does a shift, if it has less than this share of the
# effect that the same numbers have with random signs. What is left is its rounding: under 1%.
IGNORED_DEVIATION = 0.02
# Halving weights changes outputs by far more than this share, and rounding by less.
STALE_COPY_SHARE = 0.05
# In rounding units: a weight is in use if changing it moves a result by more than two calls differ.
USED_WEIGHT_UNITS = 4

# --- Dumps ---

# In float32, another runtime's order of summation is taken to triple the error of one step.
ORDER_OF_SUMS = 3.0
# In 16 bits, the limit on the median row's error is so many times the reference's, and so many
# further roundings: a sum over eight ranks costs 2.3, and a GELU made of single operators about 3.
STEP_MULTIPLE, STEP_ROUNDINGS = 2.0, 3.0
# Of two passes, a dumped tensor follows the one that it is this many times nearer to. They then
# differ by half of its rounding error, which is far more than chance gives over a whole tensor.
CLEARLY_NEARER = 1.1
# Rounding and small faults keep a row's cosine above 0.99. Another token's embedding is below this.
OTHER_INPUT_COSINE = 0.9

# --- Masks, ties and overflow ---

# At or below this, a score is masked. The mildest fill in use is -1000, to which a score is added.
MASKED = -900.0
# Fill is one number, to within what it was added to, and is far larger than the real values.
FILL_SAME_WITHIN, FILL_TIMES_LARGER = 0.02, 64.0
# In rounding units: how near the oracle's a constant fill is, and how near the reference's the
# candidate's must be, which may have had a score added to it in another order.
EXACT_FILL_UNITS, SAME_FILL_UNITS = 4, 16
# In the oracle's rounding units: enough to break a tie, and far too little to move anything else.
TIE_NUDGE_UNITS = 1024
# A change of this share of the tensor is a jump. In float64 that is ten million nudges.
TIE_JUMP = 1e-6
# Breaking a tie the other way moves an element by about its own size, which is far more than these.
SAME_TIES_UNITS, SAME_TIES_SHARE = 8, 1e-3
# Rounding units of each element that may add up in a sum, at random.
TIED_SUM_UNITS = 16
# The values inside a model, and those of a sound kernel, may be a few times its outputs; and
# tens of times its gradients.
HEADROOM = {False: 4, True: 64}
# The product of two such values overflows float32. Only a computation that diverges gets here.
EXPLODED = 2.0**64
# Loss scaling, as in float16 training. At the last, the upstream gradient nears the subnormals.
LOSS_SCALES = (2.0**-3, 2.0**-6, 2.0**-9)

# --- From one call to another ---

# Reruns of the reference have never raised a limit on an output by this much, so they are spared.
BEYOND_NOISE = 1000.0
# Half of those reruns' variance is from rounding inputs and weights again, alike in both calls.
OWN_NOISE_SHARE = 0.5**0.5
# Two runs of one kernel that adds in a random order differ by a few rounding units. Values from
# another call differ by their whole size.
TWO_CALLS_UNITS, TWO_CALLS_SHARE = 32, 1e-3
# Calls that show how far a side's own results differ; and the multiple of that which is no change,
# as for any error of the reference's.
SPREAD_CALLS, SPREAD_MULTIPLE = 3, 4.0
# A widened run that is off by this share of a result, which the real run has to within the second,
# has misread its arguments. A fault that was in both runs would be of one size in both.
MISREAD_SHARE, REAL_RUN_SHARE = 0.25, 0.03

# --- Training and dropout ---

# Adam turns rounding noise in a small gradient into a whole step, so sound final weights scatter
# widely. Each step is judged exactly; these only catch a side that drifts away unseen.
DRIFT_MULTIPLE, DRIFT_SHARE = 16.0, 0.05
# Six standard errors: with 48 or more draws, two equal distributions stray so far once in 10**7.
DROPOUT_SIGMAS, FEWEST_DROPOUT_DRAWS, MOST_DROPOUT_DRAWS = 6.0, 48, 400
# A central difference in float64 is good to about 1e-8, and one ReLU that it steps across to 1e-4.
MASK_FLOAT64_STEP, MASK_FLOAT64_LIMIT = 1e-7, 1e-3
# In the job's dtype: a step that rounding keeps, in rounding units and at the least; and the part
# of the limit that is not measured. Another mask at a rate of 0.1 is off by about 0.1.
MASK_STEP_UNITS, MASK_LEAST_STEP, MASK_LEAST_LIMIT = 4.0, 1e-3, 0.01

# --- Accepted differences ---

# An accepted difference fails once it has doubled. Another seed moves its RMS by up to a third, and
# its largest element by up to twice.
ACCEPTED_GROWTH = Distance(1.4, 2.5)
# How many times as large it may be under a probe for which no size was recorded.
ACCEPTED_UNDER_PROBES = 2.0
# Other rounding upstream moves a module's inputs by under 2%, and other inputs move them wholly.
SAME_INPUTS = 0.05
# Standard deviations of rounding that a sum may stray: one in two million by chance.
FINGERPRINT_SIGMAS = 5.0
