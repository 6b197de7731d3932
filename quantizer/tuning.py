"""The quantizer's empirical constants, as opposed to those that follow from arithmetic."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Tuning:
    """A name that ends in `_db` is in decibels."""

    # Calibration.
    sampled_batches: int = 16
    """A tensor's summary keeps a sample from this many batches."""
    sampled_elements: int = 1024
    """It keeps about this many elements from each."""
    max_rank_of_scores: int = 3
    """An output of a higher rank is a picture or a volume, rather than rows of scores."""
    max_output_columns: int = 256
    """An output with rows up to this long is summarized by column, as its columns may differ."""
    covariance_block_size: int = 144
    """Covariance is kept for blocks of about this many elements: 16 channels of a 3x3 kernel."""
    windows_per_batch: int = 128
    """How many of a convolution's windows are sampled from each batch."""
    integer_growth: float = 1.25
    """A port's limits let a tensor grow to this many times what calibrated integers make it."""

    # Other data than the calibration's.
    loudness_factor: float = 2
    """Derived calls lie this many times as far from the typical input, or as near to it."""
    added_noise: float = 0.5
    """Others get noise of this many times the input's standard deviation."""
    longer_run_factor: int = 100
    """State that is still growing gets room for this many times as many calls."""
    event_overshoot: float = 1.25
    """A held-back value this many times the fitted range is an event of its own, and is covered."""
    small_tensor_size: int = 4096
    """More bits cost next to nothing in a tensor of up to this many elements."""
    ample_room: float = 8
    """A 16-bit score has room for this many times its calibrated range, which keeps 13 bits."""

    # Ranges.
    clipping_weight: float = 4.0
    """Clipping is riskier than calibration can show, so its error counts this many times."""
    min_values_to_clip: int = 1 << 14
    """With fewer values than this, calibration says too little about the tails to clip them."""
    max_joined_range_ratio: float = 8
    """Joined tensors whose ranges differ by more than this factor share an 8-bit grid badly."""
    table_db_with_wide_table: float = 42.0
    """An int8 table below this SQNR interpolates, where a 16-bit TABLE does so in one operator."""
    table_db_without_wide_table: float = 32.0
    """The same, where interpolating takes a dozen operators."""
    table_signal_quantile: float = 0.95
    """When a table's SQNR is measured, values above this quantile count as no larger than it."""
    min_range_per_correction: float = 3
    """A function is nearly ReLU if its input spans this many times the part where they differ."""
    least_steps_for_one_range: int = 8
    """A layer with fewer uses than this is no loop, and each use keeps a range of its own."""
    least_share_for_one_range: float = 0.25
    """So does each step, if all steps' scales take less than this share of the weights' bytes."""
    min_int8_embedding_size: int = 1 << 16
    """An embedding with fewer elements than this costs little as int16."""
    min_int8_embedding_row: int = 16
    """With rows shorter than this, a scale for each row would undo what int8 saves."""

    # Outputs.
    feature_headroom: float = 2
    """The features that a deep network makes its scores from may be this many times as large."""
    layers_of_a_deep_network: int = 12
    """After this many convolutions, one more bit of rounding is a small share of all."""
    part_ratio_for_16_bits: float = 8
    """An output whose parts differ in magnitude by more than this factor needs 16 bits."""
    part_ratio_for_32_bits: float = 64
    """Beyond this factor it needs 32."""
    min_part_share: float = 0.1
    """Columns form a part of their own only if they are this share of all."""
    min_rows_for_parts: int = 16
    """Each of them must have been seen this many times."""
    probability_port_db: float = 30
    """Probabilities get 16 bits if rounding them to 8 would leave less than this SQNR."""

    # Scales by channel.
    min_rows_for_channel_scales: int = 64
    """With fewer values than this for each channel, its range is too uncertain for a scale."""
    least_channel_share: float = 1 / 256
    """No channel counts as smaller than this share of the largest."""
    powers_for_4_bits: tuple[float, float] = (0.25, 0.5)
    """A channel's scale is range**a / gain**b with these, beside 4-bit weights and 16-bit inputs.

    The noise model knows nothing of the weights' clipping, and would choose worse ones.
    """
    typical_row_share: float = 0.95
    """Beside 4-bit weights, only this share of the rows counts, since one may dwarf the rest."""
    negligible_beside_weights: float = 0.05
    """An input's rounding noise is negligible below this share of the weights' noise."""
    negligible_beside_signal: float = 1e-6
    """It is also negligible below this share of the signal's energy."""
    channel_margin_deviations: float = 3
    """A channel may reach this many standard deviations past the usual maximum."""
    channel_quantile: float = 0.9
    """The usual maximum is this quantile of all channels' maxima."""
    burst_ratio: float = 3
    """A channel bursts if its maximum is this many times that in a typical batch."""
    least_bursting_share: float = 0.1
    """If this share of a tensor's channels burst, any of them may burst on other data."""
    greatest_burst: float = 16
    """A burst of more than this many times the usual maximum stays in its own channel."""
    depthwise_margin: float = 1.5
    """Before a depthwise layer, a channel needs at most this many times its likely maximum."""
    depthwise_margin_in_16_bits: float = 4
    """With 16 bits that range is this many times wider, as the steps are still fine enough."""

    # Weights.
    min_windows_for_bias: int = 2
    """Correcting a bias needs this many windows from calibration."""
    min_windows_for_feedback: int = 64
    """Error feedback needs this many."""
    least_variance_share: float = 0.1
    """A quiet input may wake, so its variance counts as at least this share of a lively one's."""
    damping: float = 0.3
    """The share of each input's variance that counts as independent of the others.

    It is far above GPTQ's, because a few samples correlate in ways that new data does not.
    """
    max_clusters: int = 64
    """Clustered weights have at most this many values besides zero."""
    min_uses_per_cluster: int = 8
    """Each value is used at least this often, on average."""
    max_cluster_range_ratio: float = 8
    """Their outputs share a scale unless their largest weights differ by more than this factor."""

    # Estimates of error and cost.
    drift_decay: float = 0.2
    """On other data, a tensor with n values in each channel grows by n to minus this power."""
    channel_drift: float = 6
    """One channel's range is this many times less certain than the whole tensor's."""
    saturation_share: float = 0.2
    """Not all values grow at once, so this share of the estimated saturation really occurs."""
    saturation_share_by_channel: float = 0.02
    """The same, for a tensor with a scale for each channel."""
    passes_to_interpolate: int = 30
    """Interpolating without a 16-bit TABLE takes about this many passes over the data."""
    passes_for_a_wide_sum: int = 4
    """A 32-bit sum takes this many, as its operands and its readers are scaled apart."""
    least_share_left: float = 0.1
    """An estimate is trusted to remove all but this share of the error, before a new score."""
    gain_over_estimate: float = 1.5
    """Errors reinforce each other, so removing some gains this many times the estimated dB."""
    decisive_db: float = 3
    """One choice that gains this much is taken whatever has been spent."""

    # The search. A rate is in decibels gained for each doubling of the model's cost.
    max_rounds: int = 8
    """Each round estimates, widens and scores once."""
    least_gain_db: float = 0.1
    """A round that gains less is undone, unless a later one builds on it."""
    margin_db: float = 2
    """A score on a few calls is this uncertain, so the search aims so far above its goal."""
    goal_with_16_bits_db: float = 33
    """The default goal where activations have 16 bits, to beat a widened 8-bit program.

    Without a budget, an 8-bit program that scores this much needs no further round either.
    """
    rate_that_pays: float = 5
    """The rate that a widening must reach by default."""
    usable_db: float = 15
    """Below this, a program is too poor for any budget to matter."""
    rate_until_usable: float = 1
    """The rate that is enough until then."""
    validation_step_db: float = 4
    """While the user's own score is not met, each round aims to gain this much."""

    # Fitting a budget.
    max_builds: int = 5
    """After this many builds that do not fit, the search starts again with no widenings."""
    spare_share_to_use: float = 0.1
    """Weights get bits back if the room that is left is this share of what narrowing saved."""
    spare_share_to_keep: float = 0.25
    """This share of that room stays free, as the sizes of compressed weights are estimates."""


TUNING = Tuning()
