"""The verbs that train, evaluate or plan. Each joins the packages below it."""
