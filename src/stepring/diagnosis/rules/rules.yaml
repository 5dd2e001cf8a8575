# The built-in rules. docs/rules.md has the format and the metrics.
rules:
  - id: hang_mismatch
    fact_type: hang
    pattern: mismatch
    scope: hang
    priority: 102
    when: hang_s >= limit_s and fillna0(mismatched)
    severity_score: 1
    confidence: 0.7 if doubtful else 0.9
    cost_s: hang_s
    suppresses_tags: [hang, compute_bound]
    summary: "Ranks entered different collectives, and made no progress for {hang_s}."
    advice: >-
      Every rank of a group must make the same calls in the same order. Look for a branch that
      depends on the rank or on its data, such as a skipped batch or logging on one rank.

  - id: hang_stepless
    fact_type: hang
    scope: hang
    priority: 101
    when: hang_s >= limit_s and fillna0(stepless)
    severity_score: 1
    confidence: 0.7 if doubtful else 0.9
    cost_s: hang_s
    suppresses_tags: [hang, compute_bound]
    summary: "{who} made no progress for {hang_s}."
    advice: >-
      Start with the ranks that the others wait for: read their logs, and look for device errors on
      their hosts. If every rank had issued the call, look at the network and the devices.

  - id: hang
    scope: hang
    priority: 100
    when: hang_s >= limit_s
    severity_score: 1
    confidence: 0.95 if waiting_ranks > 0 and not fillna0(doubtful) else 0.7
    cost_s: hang_s
    suppresses_tags: [compute_bound]
    summary: "{who} made no progress for {hang_s}, in {phase} at step {step}."
    advice: >-
      Start with the rank that is named, since the others only wait for it: its Python stack
      shows where it stopped. If all are at the same place, look at the network and the devices.

  - id: diverged
    scope: nonfinite
    priority: 97
    when: nonfinite_values >= 5 or (nonfinite_values >= 2 and nonfinite_steps >= 20) or cut_short
    severity_score: 1
    confidence: 0.95 if nonfinite_values >= 5 else 0.7
    cost_s: nonfinite_s
    suppresses_tags: [diverged_upwards]
    summary: "The loss has been NaN or infinite since step {step}."
    advice: >-
      Go back to a checkpoint from before step {step}. Look at the batches around it, clip the
      gradients, lower the learning rate, or use bfloat16 in place of float16.

  - id: diverged_upwards
    fact_type: diverged
    scope: blow_up
    priority: 96
    derived_metrics:
      # Losses of adversarial and reinforcement learning are noisy, and may drift up.
      calm: noise_share <= 0.5
      unlearnt: >-
        loss_before <= 0.8 * loss_at_first and loss_since >= 0.6 * loss_at_first
        and (calm or loss_since >= 5 * loss_before)
      leapt: calm and loss_since >= 5 * loss_at_first
      exploded: loss_since >= 1000 * max(loss_at_first, loss_before)
    when: high_values >= 20 and trend_ratio >= 0.9 and (exploded or (rise_share <= 0.3 and (unlearnt or leapt)))
    severity_score: 1
    confidence: 0.9 if exploded else 0.7
    cost_s: high_s
    summary: "The loss rose from under {loss_before} to over {loss_since} after step {step}, and stayed there."
    advice: >-
      Unless the data or the objective changed there, go back to a checkpoint from before step
      {step}. Skip the batches around it, clip the gradients, or lower the learning rate.

  - id: memory_growth
    scope: memory
    priority: 95
    derived_metrics:
      lasting: growth_time_share >= 0.3 and left_s <= max(6 * 3600, 20 * growth_s)
      urgent: growth_s >= 60 and left_s <= 20 * growth_s
    when: growth_gb >= 0.03 and (lasting or urgent)
    severity_score: 0.3 + 0.7 * growth_s / (growth_s + left_s)
    confidence: 0.6 + 0.3 * max(min(growth_s / 600, 1), growth_s / (growth_s + left_s))
    opportunity_tags: [memory]
    summary: >-
      {who} grew by {growth_mb_per_step} MB a step, and will reach the memory limit of {limit_gb} GB
      near step {limit_step}, {left_s} after step {step}.
    advice: >-
      Save a checkpoint before then. Look for what is kept from each step, such as a list of losses
      or outputs that were not detached, or a cache with no bound, in the loader's workers too.

  - id: straggler_fixed
    fact_type: straggler
    pattern: fixed
    scope: straggler
    priority: 90
    derived_metrics:
      # A busy host delays any phase of any rank a little.
      jitter: &jitter fillna0(scattered_share) > 0.3 and delay_s < step_s / 2
      chronic: held_share >= 0.3 and delay_share >= 0.05 and held_steps >= 10 and not jitter
      every_step: held_share >= 0.9 and delay_share >= 0.12 and held_steps >= 5
      now_and_then: >-
        delay_share >= 0.12 and delay_s >= step_s / 2 and held_steps >= (4 if delay_s > 0.1 else 9)
      steady: fillna0(steady_share) > 0 and delay_share >= 0.005 and held_steps >= 10
    when: same_rank_share >= 0.7 and (chronic or every_step or now_and_then or steady)
    adjoining: same_rank_share >= 0.7 and (held_ends >= 1 or held_share >= 0.2 or delay_share >= 0.04)
    severity_score: 0.2 + 2 * delay_share
    confidence: same_rank_share * held_steps / (held_steps + 2) * (1 - 0.3 * fillna0(unsure))
    cost_s: delay_cost_s
    opportunity_tags: [load_balance]
    suppresses_tags: [compute_bound, input_imbalance, stall_recurring, straggler_rotating, work_imbalance]
    summary: "{who} held the others up in {phase}, by {delay_s} a step."
    advice: >-
      Compare the slow rank's {phase} with its peers': its share of the data, what else runs on its host, and
      its device's clocks. If the delay follows the host, replace the host.

  - id: work_imbalance
    scope: work
    priority: 89
    when: work_correlation >= 0.85 and work_share >= 0.03 and steps >= 10
    adjoining: work_correlation >= 0.7
    severity_score: 0.2 + 2 * work_share
    confidence: 0.9
    cost_s: work_cost_s
    opportunity_tags: [load_balance]
    suppresses_tags: [compute_bound, stall_recurring, straggler_rotating]
    summary: "Ranks' batches differed in size, so each step waited for the largest: {work_share} of the time."
    advice: >-
      No one host is at fault. Give the ranks equal work in each step: pack sequences, or batch by
      tokens and deal the batches out by length.

  - id: straggler_rotating
    fact_type: straggler
    pattern: rotating
    scope: straggler
    priority: 89
    derived_metrics:
      jitter: *jitter
      chronic: held_share >= 0.5 and delay_share >= 0.09 and held_steps >= 10 and not jitter
      now_and_then: >-
        delay_share >= 0.15 and delay_s >= step_s / 2 and held_steps >= (4 if delay_s > 0.1 else 9)
    when: same_rank_share < 0.7 and (chronic or now_and_then)
    adjoining: delay_share >= 0.02
    severity_score: 0.2 + 2 * delay_share
    confidence: 0.9 * held_steps / (held_steps + 2)
    cost_s: delay_cost_s
    opportunity_tags: [load_balance]
    suppresses_tags: [compute_bound, input_imbalance, stall_recurring]
    summary: "One rank after another held the others up in {phase}, by {delay_s} a step."
    advice: >-
      No one host is at fault. Even out the work in {phase}: batch samples of like size, and run
      garbage collection at the same step on all ranks.

  - id: stage_imbalance
    scope: stage
    priority: 86
    when: stage_ratio >= 1.05 and stage_share >= 0.03 and steps >= 4
    adjoining: stage_ratio >= 1.03
    severity_score: 0.2 + 2 * stage_share
    confidence: 0.9
    cost_s: stage_cost_s
    opportunity_tags: [load_balance]
    suppresses_tags: [compute_bound]
    summary: "{who} worked {stage_ratio} as long as the other stages, most of all in {phase}."
    advice: >-
      Move layers off that stage: the last also has the loss, and the first the embedding. If it is
      one rank and has no more to do than the others, look at its device and its host.

  - id: slow_link
    scope: link
    priority: 85
    when: link_share >= 0.02 and steps >= 6
    adjoining: link_share > 0
    severity_score: 0.2 + 2 * link_share
    confidence: 0.8
    cost_s: link_cost_s
    suppresses_tags: [compute_bound, slowdown]
    summary: "{who} took {link_ratio} as long over transfers as like groups of ranks did."
    advice: >-
      Check the network cards, cables and switch ports between those ranks, and whether they cross
      hosts or racks where the other groups do not.

  - id: stall
    scope: stall
    priority: 80
    when: not recurring
    severity_score: 0.1 + stall_s / window_s
    confidence: 0.9
    cost_s: stall_s
    summary: "{who} paused for {stall_s} in {phase} at step {step}."
    advice: >-
      See what the rank was doing, from its stack if one was taken: a slow file system, a call to a
      server or a loader starting up.

  - id: checkpoint_skew
    scope: checkpoint_skew
    priority: 71
    when: checkpoint_ratio >= 2 and checkpoint_skew_share >= 0.04
    adjoining: checkpoint_ratio >= 1.5
    severity_score: 0.1 + 2 * checkpoint_skew_share
    confidence: 0.8
    cost_s: checkpoint_skew_s
    opportunity_tags: [checkpoint_io]
    suppresses_tags: [checkpoint_pressure]
    summary: "{who} took {checkpoint_ratio} as long as the median rank to save a checkpoint."
    advice: Even out the shards, and check that rank's path to the storage.

  - id: checkpoint_pressure
    scope: checkpoint
    priority: 70
    when: checkpoint_share >= 0.1
    adjoining: checkpoint_share >= 0.05
    severity_score: 2 * checkpoint_share
    confidence: 0.95
    cost_s: checkpoint_s
    bucket: checkpoint
    opportunity_tags: [checkpoint_io]
    suppresses_tags: [compute_bound]
    summary: "Checkpoints blocked training for {checkpoint_share} of the time."
    advice: Save in the background, or less often.

  - id: input_bound_stage
    fact_type: input_bound
    scope: input
    priority: 61
    when: by_stage and data_ratio >= 3 and imbalance_cost_s >= 0.03 * steps * step_s and steps >= 10
    adjoining: by_stage and data_ratio >= 3 and imbalance_cost_s >= 0.015 * steps * step_s
    severity_score: 0.1 + 2 * imbalance_cost_s / window_s
    confidence: 0.8
    cost_s: imbalance_cost_s
    bucket: input
    opportunity_tags: [input_pipeline]
    suppresses_tags: [input_bound, compute_bound, stall_recurring]
    summary: "{who} waited {slowest_data_s} a step for input, and held the other stages up."
    advice: >-
      Speed up that stage's loader: more workers, prefetching, or less work for each item.

  - id: input_bound
    priority: 60
    when: data_share >= 0.15 and steps >= 3
    adjoining: data_share >= 0.1
    severity_score: (data_share - 0.1) / 0.4
    confidence: 0.9
    cost_s: data_cost_s
    bucket: input
    opportunity_tags: [input_pipeline]
    suppresses_tags: [stall_recurring]
    summary: "Training waited for input for {data_share} of each step."
    advice: >-
      Speed up the loader: more workers, prefetching, or less work for each item. On a GPU with no
      device timing this is an upper bound, since the wait may hide queued device work.

  - id: unattributed
    scope: gaps
    priority: 59
    derived_metrics:
      # A framework's own work between tiny steps is brief, and no news.
      long: gap_s >= 0.005 or (gap_s >= 0.001 and gap_samples >= 8 and gap_place_share >= 0.7)
      on_host: not gap_on_device or gap_wait_share >= 0.5
      named: gap_share >= 0.05 and gap_s >= 0.005 and gap_samples >= 3 and gap_place_share >= 0.5
    when: (named or (gap_share >= 0.15 and long)) and on_host and steps >= 3
    adjoining: gap_share >= 0.04 and gap_s >= 0.001 and on_host
    severity_score: 2 * gap_share
    confidence: 0.9
    cost_s: gap_cost_s
    suppresses_tags: [compute_bound]
    summary: "{gap_share} of each step was in no span, and could not be attributed."
    advice: >-
      Time it: wrap a source of batches in `recorder.iterate()`, or put the call in
      `with recorder.span("DATA")`. Give other work a span of its own. `stepring.start()` returns
      the recorder, under `stepring run` too.

  - id: small_io
    scope: files
    priority: 58
    when: small_share > 0.5 and small_cost_s >= 0.05 * window_s and small_calls >= 10
    adjoining: small_share > 0.5 and small_cost_s >= 0.02 * window_s
    severity_score: 2 * small_cost_s / window_s
    confidence: 0.8
    cost_s: small_cost_s
    bucket: input
    opportunity_tags: [small_io_reduction]
    summary: "Reads and writes of {small_bytes} bytes on average took {small_share} of the I/O time in {phase}."
    advice: >-
      Move 1 MiB or more in a call: pack small samples into shards, use larger chunks or a larger
      buffer, or copy the data to a local disk first.

  - id: small_io_counted
    fact_type: small_io
    scope: reads
    priority: 58
    when: data_share >= 0.15 and read_call_bytes <= 4096 and wait_per_call_s <= 0.000005 and steps >= 10
    severity_score: 2 * read_cost_s / window_s
    confidence: 0.7
    cost_s: read_cost_s
    bucket: input
    opportunity_tags: [small_io_reduction]
    summary: "Training waited for input while it was read {read_call_bytes} bytes at a time."
    advice: Read through a buffer, or read whole records or files in one call and split them in memory.

  - id: metadata_io
    scope: files
    priority: 57
    when: metadata_share > 0.5 and metadata_cost_s >= 0.05 * window_s and metadata_calls >= 10
    adjoining: metadata_share > 0.5 and metadata_cost_s >= 0.02 * window_s
    severity_score: 2 * metadata_cost_s / window_s
    confidence: 0.8
    cost_s: metadata_cost_s
    bucket: input
    opportunity_tags: [metadata_reduction]
    summary: "Calls that move no data, such as open and stat, took {metadata_share} of the I/O time in {phase}."
    advice: >-
      Use fewer and larger files, keep them open between samples, and list a directory once. A
      parallel file system asks a server for each such call.

  - id: stall_recurring
    fact_type: stall
    scope: stall
    priority: 55
    when: recurring
    severity_score: 0.4
    confidence: 0.8
    cost_s: stall_s
    suppresses_tags: [compute_bound, slowdown]
    summary: "{who} kept pausing in {phase}, for up to {stall_s} at step {step}."
    advice: See what runs every few steps, such as logging, and put a span around it.

  - id: input_imbalance
    scope: input
    priority: 50
    when: >-
      not by_stage and data_ratio >= 1.5 and imbalance_cost_s >= 0.04 * steps * step_s and steps >= 10
    adjoining: not by_stage and data_ratio >= 1.5 and imbalance_cost_s >= 0.02 * steps * step_s
    severity_score: 0.1 + 2 * imbalance_cost_s / window_s
    confidence: 0.7
    cost_s: imbalance_cost_s
    opportunity_tags: [input_pipeline, load_balance]
    summary: "{who} waited {data_ratio} as long for input as the median rank."
    advice: Even out the shards, and check that rank's storage and its share of the CPUs.

  - id: slowdown
    scope: slowdown
    priority: 40
    derived_metrics:
      is_input: slowdown_data_share > 0.5 and fillna0(data_share) >= 0.15
    when: slowdown_ratio >= 1.15 and steps >= 16 and not is_input
    adjoining: >-
      (slowdown_ratio >= 1.1 or slowdown_ratio >= 1.02 and slowdown_noise_ratio >= 1) and not is_input
    severity_score: slowdown_ratio - 1
    confidence: 0.7
    cost_s: slowdown_cost_s
    suppresses_tags: [compute_bound]
    summary: "Steps grew to {slowdown_ratio} their earlier {baseline_s}, mostly in {phase}."
    advice: >-
      Look for what grows or heats up: memory, a list of tensors that is never cleared, longer
      samples, or a device that is being throttled.

  - id: compute_bound
    priority: 10
    when: compute_share >= 0.9 and steps >= 3
    overall: true
    bucket: productive
    severity_score: 0.1
    confidence: 0.8
    summary: "Batches took {compute_share} of each step, so the job is bound by its computation."
    advice: >-
      To go faster, make the step itself cheaper: lower precision, compilation, or a profile of
      its kernels.
