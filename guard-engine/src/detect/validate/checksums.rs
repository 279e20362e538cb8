//! The check digits that many identifiers have in common.

/// The last digit is the check digit.
pub(super) fn luhn(digits: impl DoubleEndedIterator<Item = u32>) -> bool {
    let products = digits.rev().zip([1, 2].iter().cycle()).map(|(digit, by)| digit * by);
    products.map(digit_sum).sum::<u32>().is_multiple_of(10)
}

/// Verhoeff's scheme multiplies in the symmetries of a pentagon. The last digit is the check digit.
pub(super) fn verhoeff(digits: impl DoubleEndedIterator<Item = u32>) -> bool {
    const PERMUTATION: [u32; 10] = [1, 5, 7, 6, 2, 8, 3, 0, 9, 4];
    let product = digits.rev().enumerate().fold(0, |product, (place, digit)| {
        let factor = (0..place % 8).fold(digit, |digit, _| PERMUTATION[digit as usize % 10]);
        let turn = if product < 5 { product + factor } else { product + 10 - factor } % 5;
        turn + 5 * u32::from((product < 5) != (factor < 5))
    });
    product == 0
}

/// This is ISO 7064's MOD 11,10. The last digit is the check digit.
pub(super) fn mod_11_10(digits: impl Iterator<Item = u32>) -> bool {
    digits.fold(5, |state, digit| (if state == 0 { 10 } else { state } * 2 % 11 + digit) % 10) == 1
}

/// The sum ends with the weights.
pub(super) fn weighted(values: impl IntoIterator<Item = u32>, weights: &[u32]) -> u32 {
    values.into_iter().zip(weights).map(|(value, weight)| value * weight).sum()
}

pub(super) fn digit_sum(product: u32) -> u32 {
    product / 10 + product % 10
}
