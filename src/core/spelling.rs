//! What a misspelt name was likely meant to be.

/// Finds `typed` among the names, or else the nearest name that is one or two typing errors away.
pub fn closest<'n>(typed: &str, names: impl IntoIterator<Item = &'n String>) -> Option<&'n str> {
    let slips_max = if typed.rsplit('.').next().unwrap_or_default().chars().count() < 6 { 1 } else { 2 };
    let lowered = typed.to_lowercase();
    let rated = names.into_iter().filter(|name| name.len().abs_diff(typed.len()) <= 4 * slips_max);
    let rated = rated.map(|name| (strsim::osa_distance(&lowered, &name.to_lowercase()), name != typed, name));
    rated.min().filter(|(slips, ..)| *slips <= slips_max).map(|(.., name)| name.as_str())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn slips_and_case_are_forgiven_but_another_word_is_not() {
        let names = ["shop.Orders", "shop.orders", "shop.users"].map(str::to_owned);
        let found =
            ["shop.orders", "shop.USERS", "shop.uesrs", "shop.carts"].map(|typed| closest(typed, &names));
        assert_eq!(found, [Some("shop.orders"), Some("shop.users"), Some("shop.users"), None]);
    }
}
