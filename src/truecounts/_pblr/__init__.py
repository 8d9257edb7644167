"""The clustering and imputation algorithms of PBLR, as published by Zhang and Zhang (2021)."""
