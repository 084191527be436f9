//! Golden files of plans.
