"""The bootstrap over patients, and confidence intervals."""
