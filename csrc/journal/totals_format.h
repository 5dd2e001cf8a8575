// <stream>/totals, version 2: what a stream added up to where its segments were last removed. This
// is its specification.
//
// The file is only ever replaced whole. It is Totals chunks (journal/format.h) whose payloads,
// joined, are one protobuf message `Totals`. Each enum here is a message, and gives its fields'
// numbers: add, never change. A reader skips a field that it does not know, and takes an absent one
// as 0 or empty. A field with no type named is a sint64. `[]` is packed sint64, `T[]` a repeated
// field, and a map is repeated {1: key, 2: value}. Times are as in the journal; -1 is no step.
//
// Version 1 had no tags. spans/totals_v1.cpp turns it into this.
#pragma once

namespace stepring::journal::field {

enum class Totals {
  kExtent = 1,    // Extent
  kSummary = 2,   // Summary
  kTimeline = 3,  // Timeline
};

// The events that are known only by their totals.
enum class Extent {
  kFirst = 1,  // their numbers
  kEnd = 2,
  kFromNs = 3,
  kUntilNs = 4,
  kFromStep = 5,
  kUntilStep = 6,
};

// Where reading goes on, and what is open there.
enum class Pass {
  kReader = 1,          // Reader
  kEnded = 2,           // whether the process has
  kHadGap = 3,          // whether events have been missing
  kStacks = 4,          // map of a track to its Stack
  kBackground = 5,      // Background[]
  kAborted = 6,         // Aborted[]
  kLastTime = 7,        // of the latest event
  kGlobalStep = 8,      // the framework's own count
  kUnpairedEnds = 9,    // a count
  kBackwardSpans = 10,  // a count of those that ended before they began
};

enum class Reader {
  kSegment = 1,  // the last that was folded
  kNext = 2,     // the number of the next event
  kEvents = 3,   // how many were read
  kSkippedBytes = 4,
  kTrimmedBefore = 5,
  kRemoved = 6,  // []: the first and end of each gap where segments were gone
  kNames = 7,    // bytes[]: from name::kFirstUser on; empty if unknown
};

enum class Stack { kSpans = 1 };  // Span[], from the outside in

enum class Span {
  kId = 1,
  kParentId = 2,
  kStartNs = 3,
  kStep = 4,
  kParentStep = 5,
  kGlobalStep = 6,
  kTrack = 7,
  kName = 8,
  kInValidation = 9,
  kBackgroundOver = 10,
  kAttributes = 11,  // bytes, as in base/attributes.h
};

// A checkpoint whose background part may yet end.
enum class Background {
  kSpan = 1,  // Span
  kHope = 2,  // that it will: 0 unlikely, 1 possible, 2 certain
};

// A span that was aborted, and whose END may yet come.
enum class Aborted { kTrack = 1, kName = 2, kOuter = 3 };

enum class Summary {
  kPass = 1,     // Pass
  kFirstNs = 2,  // absent with no event
  kLastNs = 3,
  kFirstStep = 4,
  kLatestStep = 5,
  kLatestBatchNs = 6,  // absent with no batch
  kTotals = 7,         // NameTotals[], by the name's id
  kExceptions = 8,     // Moment[]
  kEnd = 9,            // Moment, if the process has ended
  kDeviceSteps = 10,
  // []: between, checkpoint, validation, data, forward, batch, backward, optimizer
  kDeviceTime = 11,
  kPythonStacks = 12,        // Moment[]
  kLatestCheckpointNs = 20,  // how long it took, with all its files so far
  kFirstGlobalStep = 21,     // absent unless a batch gave one
  kNextGlobalStep = 22,      // the latest batch's, plus the optimizer steps since
  kMetrics = 30,             // Metrics; absent with no METRICS or RANK_LAYOUT
};

enum class Metrics {
  kSeries = 1,      // Series[]
  kOmitted = 2,     // whether there were more names than series
  kLayout = 3,      // bytes: the attributes of the latest RANK_LAYOUT
  kTrainingNs = 4,  // of the latest TRAINING_START or NEW_TRAINING
};

// The values of one attribute of METRICS. A float is given as its IEEE 754 bits.
enum class Series {
  kKey = 1,
  kInferred = 2,
  kWidth = 3,  // the steps in a full stretch
  // []: ten numbers for each stretch. Its first and last step, and their times; its counts of
  // steps, finite values and other values; and the finite ones' sum, least and most, as floats.
  kStretches = 4,
  kEnds = 5,                // []: the first and the last value, as floats
  kFirstNonfiniteStep = 6,  // absent if all were finite
  kStreak = 7,              // how many values have come since the last finite one
  kStreakStep = 8,          // of the first of those
  kStreakNs = 9,
};

enum class NameTotals {
  kOk = 1,        // Durations
  kByStatus = 2,  // []: counts of spans, by Status
  kSingleEvents = 3,
  kNotOkNs = 4,  // the time of spans that did not end ok; absent if none
};

enum class Durations {
  kCount = 1,
  kTotal = 2,
  kLeast = 3,
  kMost = 4,
  // []: up to a count of 2,048, the durations. Past it, the count in each bucket, where that of
  // `ns` is 64 * shift + (ns >> shift), with the least shift that brings `ns` under 128.
  kValues = 5,
};

enum class Moment {
  kTimeNs = 1,
  kStep = 2,
  kName = 3,
  kAttributes = 4,  // bytes
  kOpenSpans = 5,   // []: their names, oldest first
};

enum class Timeline {
  kPass = 1,          // Pass
  kWatched = 2,       // Redo[]
  kThread = 3,        // that runs the batches
  kDepths = 4,        // []: its open spans of checkpoint, validation, input, batch and other
  kOtherThreads = 5,  // map of a thread to the same
  kFirstBatch = 6,    // FirstBatch, if one has begun
  kFirstBatchId = 7,
  kBatchStartNs = 8,
  kInBatch = 9,  // time that is productive if this batch is completed
  kInGaps = 10,  // and if one more is
  kFirstStep = 11,
  kLastStep = 12,
  kTally = 13,       // Tally, now
  kAfterBatch = 14,  // Tally, at the last completed batch
  kCompleted = 15,   // Tally, at the last completed batch, validation or save
  kSteps = 16,       // Steps, of completed batches
  kBatches = 17,     // Durations, of the same
  kOnHost = 18,      // absent unless HOST_LOOP was recorded
};

// The redoing of steps that an earlier attempt may have completed.
enum class Redo {
  kDoneBefore = 1,  // the last such step
  kGoingOn = 2,
  kTally = 3,  // Tally, where it ended or has got to
};

enum class FirstBatch { kStartNs = 1, kDuration = 2, kProductive = 3, kExtraBatches = 4 };

// The time in each bucket up to a moment.
enum class Tally { kTimeNs = 1, kCheckpoint = 2, kValidation = 3, kInput = 4, kProductive = 5 };

// []: two numbers for each range. Its first step; and its last, plus (stride - 1) << 40.
enum class Steps { kRanges = 1 };

}  // namespace stepring::journal::field
