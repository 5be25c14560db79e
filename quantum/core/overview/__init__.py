"""The cloud at a glance. It only reads, and no reply grows with the number of ports."""
