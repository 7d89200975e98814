"""Seven extractive summarisers: Lead, Luhn, LSA, LexRank, TextRank, SumBasic and KL-Sum."""
