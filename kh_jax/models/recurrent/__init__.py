"""The models of Tan et al. (2017), and the recurrent baselines of that paper and of Liu et al. (2020)."""
