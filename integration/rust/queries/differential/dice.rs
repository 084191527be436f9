//! Random choices that can be recorded, edited and replayed.

use rand::rngs::StdRng;
use rand::{Rng, SeedableRng};

/// Generators treat 0 as the simplest choice, so a shorter or smaller tape gives a simpler case.
pub struct Dice {
    tape: Vec<usize>,
    used: usize,
    source: Option<StdRng>,
}

impl Dice {
    pub fn seeded(seed: u64) -> Self {
        Self { tape: Vec::new(), used: 0, source: Some(StdRng::seed_from_u64(seed)) }
    }

    /// Makes the choices on the tape, and then always the simplest.
    pub fn replaying(tape: Vec<usize>) -> Self {
        Self { tape, used: 0, source: None }
    }

    /// The choices made so far.
    pub fn into_tape(mut self) -> Vec<usize> {
        self.tape.truncate(self.used);
        self.tape
    }

    pub fn below(&mut self, bound: usize) -> usize {
        if self.used == self.tape.len() {
            self.tape.push(self.source.as_mut().map_or(0, |source| source.random_range(0..bound)));
        }
        self.tape[self.used] %= bound;
        self.used += 1;
        self.tape[self.used - 1]
    }

    /// From `least` to `most`, both included.
    pub fn between(&mut self, least: i32, most: i32) -> i32 {
        least + self.below((most - least + 1) as usize) as i32
    }

    pub fn one_in(&mut self, times: usize) -> bool {
        self.below(times) == times - 1
    }

    pub fn pick<T: Clone>(&mut self, options: &[T]) -> T {
        options[self.below(options.len())].clone()
    }

    pub fn shuffle<T>(&mut self, items: &mut [T]) {
        for at in 0..items.len() {
            items.swap(at, at + self.below(items.len() - at));
        }
    }
}
