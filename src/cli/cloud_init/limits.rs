//! How much user_data each cloud takes.

use crate::config::Settings;

/// The limits that `size` is past: of the clouds that the config names, or of all if it names none.
pub fn exceeded(size: usize, settings: &Settings) -> Option<String> {
    let clouds = [
        ("AWS", 16 << 10, settings.aws.is_some()),
        // Its plain servers use `[openstack]`.
        ("Open Telekom Cloud", 32 << 10, settings.otc_scaling.is_some() || settings.openstack.is_some()),
        // 65,535 bytes once it is base64.
        ("OpenStack", 49_149, settings.openstack.is_some()),
        ("Azure", 65_535, settings.azure.is_some()),
        ("GCP", 256 << 10, settings.gcp.is_some()),
    ];
    let any_named = clouds.iter().any(|(_, _, named)| *named);
    let past = clouds.iter().filter(|(_, limit, named)| size > *limit && (*named || !any_named));
    let past: Vec<_> = past.map(|(cloud, limit, _)| format!("{cloud} ({limit})")).collect();
    (!past.is_empty()).then(|| past.join(", "))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_clouds_in_question_count() {
        let anywhere = Settings::default();
        assert_eq!(exceeded(16_384, &anywhere), None);
        assert_eq!(exceeded(16_385, &anywhere).unwrap(), "AWS (16384)");

        let openstack = toml::from_str("[openstack]").unwrap();
        assert_eq!(exceeded(32_768, &openstack), None);
        assert_eq!(exceeded(49_149, &openstack).unwrap(), "Open Telekom Cloud (32768)");
        assert_eq!(exceeded(49_150, &openstack).unwrap(), "Open Telekom Cloud (32768), OpenStack (49149)");
    }
}
