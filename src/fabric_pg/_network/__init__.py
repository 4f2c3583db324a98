"""Which transport and addresses Gloo uses: what each rank can offer, and on what all agree."""
