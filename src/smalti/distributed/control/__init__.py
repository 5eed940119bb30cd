"""Who is in the job: authenticated links between all ranks, and agreement on each next view. No tensors here."""
