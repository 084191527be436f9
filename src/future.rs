//! Keeps large futures off the stack.

use std::pin::Pin;

/// Like `Box::pin`, which would build the future on the stack and copy all its kilobytes from there.
/// With the allocation first, the compiler writes only its arguments, in place.
#[inline(always)]
pub fn boxed<F: Future>(start: impl FnOnce() -> F) -> Pin<Box<F>> {
    Box::into_pin(Box::write(Box::new_uninit(), start()))
}
