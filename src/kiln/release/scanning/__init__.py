"""What a release is open to: its SBOM, Grype's findings in that, and the operator's verdicts on them."""
