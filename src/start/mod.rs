pub mod failures;
