#include "base/steps.h"

#include "tests/support/check.h"

namespace stepring::tests {
namespace {

struct Steps : StepCounter {
  int64_t start(NameId name, int64_t step = kNoStep, uint32_t thread = 1) {
    return assign(Kind::kStart, name, step, thread);
  }
  int64_t end(NameId name) { return assign(Kind::kEnd, name, kNoStep, 1); }
  int64_t emit(NameId name, int64_t step = kNoStep) {
    return assign(Kind::kInstant, name, step, 1);
  }

  int64_t span(NameId name, int64_t step = kNoStep) {
    const int64_t assigned = start(name, step);
    CHECK_EQ(end(name), kNoStep);
    return assigned;
  }
};

TEST(batches_count_from_zero_across_epochs) {
  Steps steps;
  for (int epoch = 0; epoch < 2; ++epoch) {
    CHECK_EQ(steps.start(name::kEpoch), kNoStep);
    for (int i = 0; i < 3; ++i) CHECK_EQ(steps.span(name::kBatch), 3 * epoch + i);
    steps.end(name::kEpoch);
  }
}

TEST(a_given_or_restored_step_moves_the_count) {
  Steps steps;
  steps.set_next(100);
  CHECK_EQ(steps.span(name::kBatch), 100);
  CHECK_EQ(steps.span(name::kBatch, 7), 7);
  CHECK_EQ(steps.span(name::kForward, 50), 50);
  CHECK_EQ(steps.span(name::kBatch), 8);
}

TEST(the_count_stops_at_the_largest_step) {
  Steps steps;
  steps.span(name::kBatch, kMaxStep);
  CHECK_EQ(steps.span(name::kBatch), kMaxStep);
}

TEST(data_belongs_to_the_batch_that_follows_unless_it_is_inside_one) {
  Steps steps;
  CHECK_EQ(steps.span(name::kData), 0);
  steps.start(name::kBatch);
  CHECK_EQ(steps.span(name::kData), 0);
  CHECK_EQ(steps.start(name::kData, kNoStep, /*thread=*/2), 1);
  steps.end(name::kBatch);
  CHECK_EQ(steps.span(name::kData), 1);
}

TEST(other_events_belong_to_the_latest_batch) {
  Steps steps;
  CHECK_EQ(steps.emit(name::kFirstUser), kNoStep);
  steps.span(name::kBatch, 4);
  CHECK_EQ(steps.emit(name::kFirstUser), 4);
  CHECK_EQ(steps.span(name::kFirstUser), 4);
  CHECK_EQ(steps.span(name::kCheckpoint), 4);
  CHECK_EQ(steps.span(name::kTraining), kNoStep);
  CHECK_EQ(steps.emit(name::kProcessEnd, 9), kNoStep);
}

TEST(batches_and_data_inside_validation_take_no_step) {
  Steps steps;
  steps.span(name::kBatch);
  CHECK_EQ(steps.start(name::kValidation), 0);
  steps.span(name::kValidation);
  CHECK_EQ(steps.span(name::kData), kNoStep);
  CHECK_EQ(steps.span(name::kBatch, 30), kNoStep);
  steps.end(name::kValidation);
  CHECK_EQ(steps.span(name::kBatch), 1);
}

TEST(validation_in_another_thread_leaves_training_its_steps) {
  Steps steps;
  steps.start(name::kValidation, kNoStep, /*thread=*/2);
  CHECK_EQ(steps.span(name::kBatch), 0);
}

TEST(validation_that_is_left_open_ends_with_its_epoch) {
  Steps steps;
  steps.start(name::kEpoch);
  steps.start(name::kValidation);
  steps.span(name::kEpoch);
  CHECK_EQ(steps.span(name::kBatch), kNoStep);
  steps.end(name::kEpoch);
  CHECK_EQ(steps.span(name::kBatch), 0);
}

}  // namespace
}  // namespace stepring::tests
