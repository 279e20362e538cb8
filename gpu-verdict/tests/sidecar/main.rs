//! The sidecar with real models, in one binary so that it links once.

mod classifier;
mod entities;
mod families;
mod hub;
mod model;
mod rig;
