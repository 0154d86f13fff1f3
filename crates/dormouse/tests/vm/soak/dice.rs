//! The soak's seeded source of choices.

pub struct Dice(blake3::OutputReader);

impl Dice {
    /// Each `purpose` has a sequence of its own, so that threads do not disturb each other's.
    pub fn new(seed: u64, purpose: &str) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(&seed.to_le_bytes());
        hasher.update(purpose.as_bytes());
        Self(hasher.finalize_xof())
    }

    /// A number from 0 to one less than `sides`.
    pub fn roll(&mut self, sides: usize) -> usize {
        let mut bytes = [0; size_of::<usize>()];
        self.0.fill(&mut bytes);
        usize::from_le_bytes(bytes) % sides
    }
}
